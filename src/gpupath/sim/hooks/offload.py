"""Times optimizers that run on the CPU, and stands in for those that DeepSpeed would compile."""

import importlib
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from . import link

BUILDER_MODULE = "deepspeed.ops.op_builder.builder"

# PyTorch's unfused Adam passes over a tensor 20 times where a fused one does 7 times.
_UNFUSED_PASSES = 3


def _charge(updated: Iterable[Any], read: Iterable[Any], passes: int = 1) -> None:
    def size_bytes(values: Iterable[Any]) -> int:
        tensors = (getattr(value, "_local_tensor", value) for value in values)
        return sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor) and x.is_cpu)

    if moved_bytes := passes * (2 * size_bytes(updated) + size_bytes(read)):
        link.emit("cpu_work", moved_bytes)
        link.notice("An optimizer runs on the CPU, at an assumed share of the host's bandwidth.")


def time_update(optimizer: torch.optim.Optimizer) -> None:
    """For an optimizer that has just stepped."""
    if any(isinstance(held, _CpuKernels) for held in vars(optimizer).values()):
        return  # Its kernels have timed themselves.
    for group in optimizer.param_groups:
        if not (group["params"] and group["params"][0].is_cpu):
            continue
        weights = [weight for weight in group["params"] if weight.grad is not None]
        state = [value for weight in weights for value in optimizer.state[weight].values()]
        passes = 1 if group.get("fused") else _UNFUSED_PASSES
        _charge(weights + state, (weight.grad for weight in weights), passes)


class _CpuKernels:
    """DeepSpeed's CPU Adam, Lion or Adagrad. The real ones would touch every page of the model."""

    def __getattr__(self, name: str) -> Any:
        if "_update" in name:
            return self._update
        if name.startswith(("create_", "destroy_")) or name.endswith(("_supported", "_numel")):
            return lambda *_: 1
        raise AttributeError(f"gpupath has no stand-in for DeepSpeed's {name}")

    @staticmethod
    def _update(*values: Any) -> None:
        weights, gradients, *state = (x for x in values if isinstance(x, torch.Tensor))
        _charge([weights, *state], [gradients])


def _multi_tensor_adam(
    _chunk: int, _skip: torch.Tensor, lists: Sequence[list[torch.Tensor]], *_: Any
) -> None:
    """PyTorch's fused Adam makes the same passes."""
    gradients, weights, means, squares, *_more = lists
    steps = [weights[0].new_empty((), dtype=torch.float32)] * len(weights)
    rates: dict[str, Any] = dict.fromkeys(("lr", "beta1", "beta2", "weight_decay", "eps"), 0.5)
    torch._fused_adamw_(
        weights, gradients, means, squares, [], steps, **rates, amsgrad=False, maximize=False
    )


def stand_in_for_builds() -> None:
    """Building them takes minutes, and the fused one needs CUDA's compiler."""
    builder = importlib.import_module(BUILDER_MODULE).OpBuilder
    builder._loaded_ops.update(
        dict.fromkeys(("cpu_adam", "cpu_lion", "cpu_adagrad"), _CpuKernels()),
        fused_adam=types.SimpleNamespace(multi_tensor_adam=_multi_tensor_adam),
    )
