"""The time that a GPU takes over each operator."""

from gpupath.cluster.gpus import Gpu
from gpupath.engine.costs.cost import Basis, Category, Cost
from gpupath.engine.ops import Op, Tensor

__all__ = ["Basis", "Category", "Cost", "KernelCosts"]

LAUNCH_S = 2e-6


class KernelCosts:
    """A plain roofline."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def price(self, op: Op) -> Cost:
        tensors = list(op.outputs)
        for argument in op.arguments.values():
            values = argument if isinstance(argument, tuple) else (argument,)
            tensors += [value for value in values if isinstance(value, Tensor)]
        size_bytes = sum(tensor.elements * tensor.itemsize for tensor in tensors)
        flops = sum(2.0 * gemm.batch * gemm.m * gemm.n * gemm.k for gemm in op.gemms)
        return self._roofline("gemm" if flops else "other", flops, size_bytes, len(op.kernels))

    def device_copy(self, size_bytes: int) -> Cost:
        return self._roofline("copy", 0, 2 * size_bytes, 1)

    def memset(self, size_bytes: int) -> Cost:
        return self._roofline("copy", 0, size_bytes, 1)

    def _roofline(self, category: Category, flops: float, size_bytes: int, launches: int) -> Cost:
        math_s = flops / (0.7e12 * self._gpu.bf16_tflops)
        memory_s = size_bytes / (0.85e9 * self._gpu.hbm_gb_per_s)
        seconds = max(launches, 1) * LAUNCH_S + max(math_s, memory_s)
        return Cost(seconds, flops, category, Basis.WEAK, 1.0)
