"""Marks the end of each step, and stops the script when asked."""

import functools
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import link, offload, tags

# Another optimizer takes the lead after this many updates without one of the lead's: more than a
# GAN's critic makes, and soon enough after a warm-up phase.
_TAKEOVER_UPDATES = 10
_OPTIMIZER_FILE = Optimizer.profile_hook_step.__code__.co_filename


def _is_nested_update() -> bool:
    """Whether one optimizer's step has called another's, or its base class's."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return (
        sum(code.co_name == "wrapper" and code.co_filename == _OPTIMIZER_FILE for code in codes) > 1
    )


def _let_watchdogs_catch_up() -> None:
    """DDP is about to replace its buckets, and NCCL's watchdog holds the old ones until it next
    looks, in real time. Waiting for that keeps peak memory the same in every run."""
    link.settle()
    c10d: Any = torch.distributed.distributed_c10d
    for group in list(c10d._world.pg_map):
        for backend in map(group._get_backend, group._device_types):
            if isinstance(backend, c10d.ProcessGroupNCCL):
                group._wait_for_pending_works()


class _Steps:
    """A step ends with each update by the lead optimizer, so several optimizers make one step."""

    def __init__(self, finish: Callable[[], None], begin_step: Callable[[], None]) -> None:
        self._finish = finish
        self._begin_step = begin_step
        self._lead: tuple[int, int] | None = None
        self._since_lead: Counter[tuple[int, int]] = Counter()

    def before_update(self, *_: Any) -> None:
        link.emit("updating", True)

    def after_update(self, optimizer: Optimizer, *_: Any) -> None:
        link.emit("updating", False)
        tags.find_owners_once()
        tags.tag([optimizer])
        if _is_nested_update():
            return
        offload.time_update(optimizer)
        # ZeRO hands one optimizer each part of the weights in turn, so each part counts apart.
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        updater = id(optimizer), id(next(weights, optimizer))
        self._since_lead[updater] += 1
        if self._lead is None or self._since_lead[updater] >= _TAKEOVER_UPDATES:
            self._lead = updater
        if updater == self._lead:
            self._since_lead.clear()
            self._end_step()

    def after_backward(self) -> None:
        if self._lead is not None:
            return
        if torch.nn.parallel.DistributedDataParallel in tags.find_owners_once():
            _let_watchdogs_catch_up()
        if Optimizer not in tags.find_owners_once():
            link.notice("The script has no torch optimizer, so each backward pass ends a step.")
            self._end_step()

    def _end_step(self) -> None:
        stream = torch.cuda.current_stream().cuda_stream if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
        link.submit(stream, "step")
        self.stop_if_asked()
        self._begin_step()

    def stop_if_asked(self) -> None:
        if link.ask("may_go_on") != b"stop":
            return
        self._finish()
        sys.stdout.flush()
        sys.stderr.flush()
        link.finish_profile()
        os._exit(0)  # An exception could be caught, and would run the script's clean-up.


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile must not look into it when it compiles an optimizer's step."""
    return _disable_dynamo(lambda *arguments: hook(*arguments))


def install(finish: Callable[[], None], begin_step: Callable[[], None]) -> None:
    steps = _Steps(finish, begin_step)
    register_optimizer_step_pre_hook(_untraced(steps.before_update))
    register_optimizer_step_post_hook(_untraced(steps.after_update))

    backward = torch.autograd.backward

    @functools.wraps(backward)
    def backward_then_mark(*positional: Any, **keywords: Any) -> None:
        backward(*positional, **keywords)
        if torch._C._current_graph_task_id() < 0:  # Not a checkpoint's, inside another.
            after_backward()

    after_backward = _untraced(steps.after_backward)
    torch.autograd.backward = backward_then_mark

    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def replay_then_ask(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)  # It may hold a whole step, and then no hook of the optimizer runs.
        steps.stop_if_asked()

    torch.cuda.CUDAGraph.replay = replay_then_ask  # type: ignore[method-assign,assignment]
