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
        group, dim, padded = 4 // width, shape.head_dim, -(-shape.head_dim // 16) * 16
        number, pages = f"<u{width}", shape.layers * shape.heads * block_size // _PAGE
        page = np.dtype(
            [
                ("keys", "<u4", (padded // group, _PAGE)),
                ("values", number, (_PAGE // group, padded, group)),
                ("scales", "<f4", (2, _PAGE)),
            ]
        )
        # Each is [layer][head][token] and then, but for the scales, [dim].
        self._stored = np.dtype(
            [
                ("keys", "<u4", (pages, _PAGE, dim // group)),
                ("values", number, (pages, _PAGE // group, group, dim)),
                ("scales", "<f4", (2, pages, _PAGE)),
            ]
        )
        pool = blocks.view(page)
        self._views = {
            "keys": pool["keys"][:, :, : dim // group].swapaxes(2, 3),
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
