"""Says which blocks of memory are weights, gradients and optimizer state."""

import functools
import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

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
        own = vars(owner).get("_parameters", {}).values()
        yield "weights", own
        yield "weights", (getattr(weight, "ds_tensor", None) for weight in own)  # ZeRO-3's shard.
        return
    # Wrappers of other optimizers often skip Optimizer's constructor.
    weights = [w for group in getattr(owner, "param_groups", ()) for w in group["params"]]
    yield "weights", weights
    yield "gradients", (getattr(weight, "grad", None) for weight in weights)
    for state in getattr(owner, "state", {}).values():
        if isinstance(state, dict):
            yield "optimizer", state.values()


def tag(owners: Iterable[Optimizer | torch.nn.Module]) -> None:
    uses = (pair for owner in owners for pair in _tensors_of(owner))
    # Sorted, since the collector lists objects in no fixed order.
    for address, use in sorted(
        {(address, use) for use, held in uses for address in _addresses(held)}
    ):
        link.emit("tag", address, use)


def _find_owners(*_: object) -> frozenset[type]:
    """Tags what every model and optimizer holds, which is slow, and returns their classes."""
    owners = [item for item in gc.get_objects() if issubclass(type(item), _OWNERS)]
    tag(owners)
    return frozenset(base for kind in set(map(type, owners)) for base in kind.__mro__)


find_owners_once = functools.cache(_find_owners)


def install() -> None:
    on_out_of_memory = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
    torch.cuda._lazy_call(lambda: on_out_of_memory(_find_owners))  # type: ignore[no-untyped-call]

    resize = torch.UntypedStorage.resize_

    def resize_and_tag(storage: torch.UntypedStorage, size: int) -> Any:
        """FSDP holds gathered weights in storages that it shrinks to nothing between uses."""
        was_empty = not storage.nbytes()
        if storage.is_cuda and not was_empty and not size:
            link.emit("tag", storage.data_ptr(), "weights")
        resized = resize(storage, size)
        if storage.is_cuda and was_empty and size:
            link.emit("tag", storage.data_ptr(), "weights")
        return resized

    torch.UntypedStorage.resize_ = resize_and_tag  # type: ignore[method-assign,assignment]
