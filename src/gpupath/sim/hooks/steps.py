"""Marks the end of each step, and stops the script when asked."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import link, tags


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
            tags.tag_everything()
        tags.tag([optimizer])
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

    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def replay_then_ask(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)  # It may hold a whole step, and then no hook of the optimizer runs.
        steps.stop_if_asked()

    torch.cuda.CUDAGraph.replay = replay_then_ask  # type: ignore[method-assign,assignment]
