import itertools

import torch
from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty

from gpupath.sim.hooks.shortcuts import Chunks


def test_lazy_chunks_are_pytorchs_own():
    for rows, count, dim in itertools.product(range(20), range(1, 12), range(2)):
        tensor = torch.arange(rows * 5).view(rows, 5)
        pairs = zip(Chunks(tensor, count, dim), _chunk_with_empty(tensor, count, dim), strict=True)
        assert all(ours.shape == theirs.shape and ours.equal(theirs) for ours, theirs in pairs)
