"""Work of PyTorch's that grows with the number of ranks, done more cheaply to the same effect."""

import functools
import importlib
from typing import Any

import torch


class Chunks:
    """What FSDP's `_chunk_with_empty` returns. It cuts a view for every rank, and reads two."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor = tensor
        self._count = num_chunks
        self._dim = dim

    def __getitem__(self, index: int) -> torch.Tensor:
        length = self._tensor.size(self._dim)
        each = -(-length // self._count)
        start = range(self._count)[index] * each
        if length and start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(each, length - start))

    def __len__(self) -> int:
        return self._count


FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param"


def cut_shards_lazily() -> None:
    vars(importlib.import_module(FSDP_MODULE))["_chunk_with_empty"] = Chunks


def share_rank_maps() -> None:
    """Each slice of a device mesh keeps its own tuple of the whole world's ranks, and DTensor
    compares those for most operators. One shared tuple is smaller and faster."""
    mesh_class: Any = torch.distributed.device_mesh.DeviceMesh
    construct = mesh_class.__init__
    known: dict[tuple[int, ...], tuple[int, ...]] = {}

    @functools.wraps(construct)
    def construct_then_share(mesh: Any, /, *positional: Any, **keywords: Any) -> None:
        construct(mesh, *positional, **keywords)
        if ranks := getattr(mesh, "_flatten_rank_map", None):  # Older releases have none.
            mesh._flatten_rank_map = known.setdefault(ranks, ranks)

    mesh_class.__init__ = construct_then_share
