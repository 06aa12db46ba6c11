"""Set-up work of PyTorch's that grows with the number of ranks, done lazily to the same effect."""

import importlib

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
