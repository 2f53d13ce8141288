"""The KV cache's memory. A block holds every layer, even one whose window has moved past it."""

from collections.abc import Sequence

import torch

from reprise.backends.base import KvLayer, KvShape


def block_numbers(groups: Sequence[KvShape], block_size: int) -> list[int]:
    """How many each group has in a block."""
    return [2 * group.layers * group.heads * block_size * group.head_dim for group in groups]


class Cache:
    """A block is its groups end to end, each as [keys, values][layer][head][token][dim]."""

    def __init__(self, blocks: torch.Tensor, groups: Sequence[KvShape], block_size: int) -> None:
        self.blocks, self.groups, self.block_size = blocks, groups, block_size
        shares = blocks[0].split(block_numbers(groups, block_size))
        self._first = {
            group: share.view(2, group.layers, -1)
            for group, share in zip(groups, shares, strict=True)
        }

    def at(self, kv_layer: KvLayer) -> tuple[torch.Tensor, ...]:
        """A layer's keys and values in the first block, from which kernels find the others."""
        return tuple(self._first[kv_layer.group][:, kv_layer.layer])
