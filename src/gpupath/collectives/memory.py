"""The GPU memory that NCCL holds for a communicator. It allocates in pages of 2 MiB."""

from gpupath.collectives.graphs import Graphs
from gpupath.collectives.layout import Shape
from gpupath.collectives.nccl_tables import NVLS_CHUNK_BYTES
from gpupath.units import MIB

_PAGE_BYTES = 2 * MIB
_COMMUNICATOR_BYTES = 2 * _PAGE_BYTES
_CHANNEL_BYTES = 3 * _PAGE_BYTES  # Three small tables, a page each.
# The buffers of LL (512 KiB), LL128 (4,915,200 B) and Simple (4 MiB), and each end's flags.
_CONNECTION_BYTES = 6 * _PAGE_BYTES
_NVLS_SLICE_BYTES = 2 * 8 * NVLS_CHUNK_BYTES  # For each channel and head: eight slots each way.


def communicator_bytes(shape: Shape, graphs: Graphs) -> int:
    """NCCL connects an algorithm when it first picks it. This counts those that it picks at some
    size: rings always, trees between nodes, and NVLS where there is any."""
    if shape.ranks == 1:
        return _COMMUNICATOR_BYTES
    connections = 1 if shape.nodes == 1 else 3  # From the ring; from a parent and a child.
    size_bytes = _COMMUNICATOR_BYTES + graphs.p2p_channels * _CHANNEL_BYTES
    size_bytes += graphs.channels * connections * _CONNECTION_BYTES
    if graphs.nvls is not None:
        size_bytes += graphs.nvls_channels * graphs.nvls.count * _NVLS_SLICE_BYTES
    return size_bytes
