"""Moving a block between the kernels' layout (csrc/kernels/pages.h) and the stored one."""

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import KvShape

_PAGE = 16


class Pages:
    def __init__(
        self, blocks: NDArray[np.uint8], shape: KvShape, block_size: int, width: int
    ) -> None:
        """`width` is the bytes of one number."""
        group, padded = 1 if width == 4 else 2, -(-shape.head_dim // 16) * 16
        dim = shape.head_dim
        key_dim = padded if width == 1 else dim  # An 8-bit key is rotated into its padding too.
        lane = f"<u{group * width}"
        number, pages = f"<u{width}", shape.layers * shape.heads * block_size // _PAGE
        page = np.dtype(
            [
                ("keys", lane, (padded // group, _PAGE)),
                ("values", number, (_PAGE // group, padded, group)),
                ("scales", "<f4", (2, _PAGE)),
            ]
        )
        # Each is [layer][head][token] and then, but for the scales, [dim].
        self._stored = np.dtype(
            [
                ("keys", lane, (pages, _PAGE, key_dim // group)),
                ("values", number, (pages, _PAGE // group, group, dim)),
                ("scales", "<f4", (2, pages, _PAGE)),
            ]
        )
        pool = blocks.view(page)
        self._views = {
            "keys": pool["keys"][:, :, : key_dim // group].swapaxes(2, 3),
            "values": pool["values"][:, :, :, :dim].swapaxes(3, 4),
            "scales": pool["scales"].swapaxes(1, 2),
        }

    def export(self, block: int) -> list[memoryview]:
        return [np.ascontiguousarray(view[block]).data for view in self._views.values()]

    def restore(self, block: int, kv: memoryview) -> memoryview:
        """Fill a block from the start of `kv`, and return the rest."""
        stored = np.frombuffer(kv, self._stored, count=1)
        self._views["keys"][block] = stored["keys"][0]
        self._views["scales"][block] = stored["scales"][0]
        # One token of each group at a time, or NumPy's innermost loop would be the group.
        for member, values in enumerate(np.moveaxis(stored["values"][0], 2, 0)):
            self._views["values"][block, :, :, member] = values
        return kv[self._stored.itemsize :]
