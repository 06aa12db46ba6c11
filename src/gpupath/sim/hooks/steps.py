"""Marks the end of each step, stops the script when asked, and says which tensors are what."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import link

_SUBCLASS = torch._C.DispatchKey.Python
_OWNERS = (Optimizer, torch.nn.Module)


def _addresses(tensors: Iterable[Any]) -> Iterator[int]:
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor)  # A DTensor's own shard.
        is_plain = isinstance(local, torch.Tensor) and torch._C._has_storage(local)
        if is_plain and local.is_cuda and not torch._C._dispatch_keys(local).has(_SUBCLASS):
            yield local.untyped_storage().data_ptr()


def _tensors_of(owner: Optimizer | torch.nn.Module) -> Iterator[tuple[str, Iterable[Any]]]:
    if not isinstance(owner, Optimizer):
        yield "weights", vars(owner).get("_parameters", {}).values()
        return
    # Wrappers of other optimizers often skip Optimizer's constructor.
    weights = [w for group in getattr(owner, "param_groups", ()) for w in group["params"]]
    yield "weights", weights
    yield "gradients", (getattr(weight, "grad", None) for weight in weights)
    for state in getattr(owner, "state", {}).values():
        if isinstance(state, dict):
            yield "optimizer", state.values()


def _tag(owners: Iterable[Optimizer | torch.nn.Module]) -> None:
    uses = (pair for owner in owners for pair in _tensors_of(owner))
    # Sorted, since the collector lists objects in no fixed order.
    for tag in sorted({(address, use) for use, held in uses for address in _addresses(held)}):
        link.emit("tag", *tag)


def _tag_everything(*_: object) -> None:
    """Also finds weights that no optimizer has stepped, which is slow."""
    _tag([item for item in gc.get_objects() if issubclass(type(item), _OWNERS)])


class _Steps:
    """A step ends with each update by the lead optimizer, so several optimizers make one step."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish
        self._lead: int | None = None
        self._since_lead: set[int] = set()

    def before_update(self, *_: Any) -> None:
        link.emit("updating", True)

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        link.emit("updating", False)
        if self._lead is None:
            _tag_everything()
        _tag([optimizer])
        # One that updates twice while the lead does not takes over, as after a warm-up phase.
        if self._lead is None or id(optimizer) in self._since_lead:
            self._lead = id(optimizer)
        if id(optimizer) != self._lead:
            self._since_lead.add(id(optimizer))
            return
        self._since_lead.clear()
        stream = torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
        link.submit(stream, "step", type(optimizer).__name__)
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if link.ask("may_go_on") != b"stop":
            return
        self._finish()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)  # An exception could be caught, and would run the script's clean-up.


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile must not look into it when it compiles an optimizer's step."""
    return _disable_dynamo(lambda *arguments: hook(*arguments))


def install(finish: Callable[[], None]) -> None:
    steps = _Steps(finish)
    register_optimizer_step_pre_hook(_untraced(steps.before_update))
    register_optimizer_step_post_hook(_untraced(steps.after_update))
    on_out_of_memory = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
    torch.cuda._lazy_call(lambda: on_out_of_memory(_tag_everything))  # type: ignore[no-untyped-call]

    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def replay_then_ask(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)  # It may hold a whole step, and then no hook of the optimizer runs.
        steps.stop_if_asked()

    torch.cuda.CUDAGraph.replay = replay_then_ask  # type: ignore[method-assign,assignment]
