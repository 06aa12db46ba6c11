import itertools

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import _chunk_with_empty

from gpupath.sim.hooks.shortcuts import Chunks, share_rank_maps


def test_lazy_chunks_are_pytorchs_own():
    for rows, count, dim in itertools.product(range(20), range(1, 12), range(2)):
        tensor = torch.arange(rows * 5).view(rows, 5)
        pairs = zip(Chunks(tensor, count, dim), _chunk_with_empty(tensor, count, dim), strict=True)
        assert all(ours.shape == theirs.shape and ours.equal(theirs) for ours, theirs in pairs)


def test_meshes_share_their_ranks_only_if_those_are_equal(monkeypatch):
    monkeypatch.setattr(DeviceMesh, "__init__", DeviceMesh.__init__)  # Undone after the test.
    share_rank_maps()
    one, same, other = (
        DeviceMesh("cpu", ranks, _init_backend=False, _rank=0) for ranks in ([0, 1], [0, 1], [1, 0])
    )
    assert one._flatten_rank_map is same._flatten_rank_map
    assert one == same != other
