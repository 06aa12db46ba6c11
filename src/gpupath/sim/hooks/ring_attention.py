"""PyTorch's causal context parallelism does different work on each rank, but its collectives look
the same from all of them."""

import functools
import inspect
import sys
from typing import Any

import torch.distributed as dist

from . import link

_PACKAGE = "torch.distributed.tensor.experimental"
MODULES = f"{_PACKAGE}._attention", f"{_PACKAGE}._context_parallel._attention"


@functools.cache
def _announce(group: dist.ProcessGroup) -> None:
    link.emit("unlike", dist.get_process_group_ranks(group))


def install(name: str) -> None:
    module: Any = sys.modules[name]
    attend = getattr(module, "_templated_ring_attention", None)
    if attend is None or attend.__module__ != name:
        return
    signature = inspect.signature(attend)

    @functools.wraps(attend)
    def announce_and_attend(*arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named).arguments
        if given.get("is_causal"):
            _announce(given["group"] if "group" in given else given["mesh"].get_group())
        return attend(*arguments, **named)

    module._templated_ring_attention = announce_and_attend
