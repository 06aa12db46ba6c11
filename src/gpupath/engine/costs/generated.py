"""Triton's kernels, which come with a count of bytes in place of tensors."""

from gpupath.engine.costs.cost import Basis, Work
from gpupath.engine.costs.device import Device
from gpupath.engine.ops import Op

# Against the best elementwise kernel (assumptions). A looped reduction reads its rows again.
EFFICIENCY_BY_PREFIX = {"triton_per_": 0.9, "triton_red_": 0.75}


def is_generated(op: Op) -> bool:
    return isinstance(op.arguments.get("moved_bytes", op.arguments.get("passed_bytes")), int)


def generated(device: Device, op: Op) -> Work:
    """Inductor says how many bytes a kernel moves. Of any other, only its arguments are known."""
    is_counted = "moved_bytes" in op.arguments
    size_bytes = op.arguments["moved_bytes" if is_counted else "passed_bytes"]
    assert isinstance(size_bytes, int)
    efficiency = EFFICIENCY_BY_PREFIX.get(op.name[: len("triton_red_")])
    return Work(
        "reduction" if efficiency else "elementwise",
        Basis.MODELLED if is_counted else Basis.WEAK,
        (device.stream(size_bytes, efficiency=efficiency or 1.0),),
    )
