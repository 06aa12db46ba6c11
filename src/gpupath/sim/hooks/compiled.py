"""Tells the observer what Triton's kernels move, since the driver sees only their names."""

import contextlib
import ctypes
import functools
import importlib
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from . import link

INDUCTOR_MODULE = "torch._inductor.runtime.triton_heuristics"
CODEGEN_MODULE = "torch._inductor.codegen.triton"
TRITON_MODULE = "triton.runtime.jit"

Describe = Callable[[bytes | None], None]
MakeUp = Callable[[ctypes.c_size_t], None]

_SMALL_BYTES = 256 << 10
_ONE = {
    torch.float64: struct.pack("d", 1),
    torch.float32: struct.pack("f", 1),
    torch.float16: struct.pack("e", 1),
    torch.bfloat16: struct.pack("f", 1)[2:],
}


def _tensor_bytes(values: Iterable[Any]) -> int:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


@contextlib.contextmanager
def _describing(describe: Describe, arguments: dict[str, int]) -> Iterator[None]:
    describe(json.dumps(arguments).encode())
    try:
        yield
    finally:
        describe(None)


def _fill_if_small(result: Any, make_up: MakeUp) -> None:
    """As for any operator that is not run: floats read 1 and integers 0."""
    if (
        isinstance(result, torch.Tensor)
        and result.nbytes <= _SMALL_BYTES
        and result.is_contiguous()
    ):
        pattern = _ONE.get(result.dtype, bytes(result.element_size()))
        ctypes.memmove(result.data_ptr(), pattern * result.numel(), result.nbytes)
        make_up(ctypes.c_size_t(result.untyped_storage().data_ptr()))


def _multiplies(function: Any) -> bool:
    """Then its bytes say little about its time, and it is left unpriced."""
    return "dot(" in function.src


def _stop_tuning(config: Any, tuner: Any) -> None:
    """Nothing is gained by it on a GPU whose costs ignore a kernel's configuration."""

    def keep_first(kernel: Any, *_: Any, **__: Any) -> None:
        del kernel.launchers[1:]

    config.triton.autotune_pointwise = False
    config.max_autotune_gemm_backends = "ATEN"
    tuner.autotune_to_one_config = keep_first
    tuner.coordinate_descent_tuning = lambda _, launcher, *__, **___: launcher


def _bytes_of_generated(kernel: Any, values: Iterable[Any]) -> dict[str, int]:
    if kernel.heuristic_type.name == "TEMPLATE" or _multiplies(kernel.fn):
        return {}
    passed_bytes = _tensor_bytes(values)
    meta = kernel.inductor_meta
    if "kernel_num_gb" not in meta:
        return {"passed_bytes": passed_bytes}
    # Lookups and slices touch less than they are passed. Inductor counts for the first shapes.
    share = meta.setdefault("touched_share", meta["kernel_num_gb"] * 1e9 / max(passed_bytes, 1))
    return {"moved_bytes": round(share * passed_bytes)}


def count_bytes() -> None:
    """Inductor does so for a kernel that it might benchmark. Left on, the setting also prints."""
    config: Any = importlib.import_module("torch._inductor.config")
    kernel = importlib.import_module(CODEGEN_MODULE).TritonKernel
    kernel.codegen_kernel = config.patch(benchmark_kernel=True)(kernel.codegen_kernel)


def hook_inductor(describe: Describe, make_up: MakeUp) -> None:
    config: Any = importlib.import_module("torch._inductor.config")
    tuner = importlib.import_module(INDUCTOR_MODULE).CachingAutotuner
    _stop_tuning(config, tuner)
    run = tuner.run

    @functools.wraps(run)
    def run_described(kernel: Any, *values: Any, **keywords: Any) -> Any:
        link.notice("MFU counts any recomputation inside torch.compile as useful work.")
        with _describing(describe, _bytes_of_generated(kernel, values)):
            result = run(kernel, *values, **keywords)
        updated = kernel.inductor_meta.get("mutated_arg_names", ())  # They keep their values.
        for name, value in zip(kernel.fn.arg_names, values, strict=False):
            if name.startswith("in_out_ptr") or (
                name.startswith("out_ptr") and name not in updated
            ):
                _fill_if_small(value, make_up)
        return result

    tuner.run = run_described


def hook_triton(describe: Describe) -> None:
    kernel = importlib.import_module(TRITON_MODULE).JITFunction
    run = kernel.run

    @functools.wraps(run)
    def run_described(self: Any, *values: Any, **keywords: Any) -> Any:
        multiplies = _multiplies(self)
        passed = (
            {} if multiplies else {"passed_bytes": _tensor_bytes([*values, *keywords.values()])}
        )
        with _describing(describe, passed):
            return run(self, *values, **keywords)

    kernel.run = run_described
