"""Marks the steps in which a script evaluates or saves, so that they do not count as steady."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import link


def _mark(purpose: str) -> None:
    if not torch.compiler.is_compiling():
        link.emit("aside", purpose)


def _marking_saves(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def mark_then_call(*positional: Any, **keywords: Any) -> Any:
        # A module calls this on each of its children, and once is enough.
        if sys._getframe(1).f_code is not function.__code__:
            _mark("checkpoint")
        return function(*positional, **keywords)

    return mark_then_call


def install() -> None:
    train = torch.nn.Module.train

    @functools.wraps(train)
    def mark_then_train(module: torch.nn.Module, mode: bool = True) -> Any:
        # A frozen teacher or reference model is part of the step.
        is_outermost = sys._getframe(1).f_code is not train.__code__
        stops_training = is_outermost and module.training and not mode
        if stops_training and any(weight.requires_grad for weight in module.parameters()):
            _mark("evaluation")
        return train(module, mode)

    torch.nn.Module.train = mark_then_train  # type: ignore[method-assign,assignment]
    for owner in (torch.nn.Module, torch.optim.Optimizer):
        owner.state_dict = _marking_saves(owner.state_dict)  # type: ignore[method-assign]
    torch.save = _marking_saves(torch.save)
