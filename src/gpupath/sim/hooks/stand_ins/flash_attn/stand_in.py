"""What the stand-in lacks can be imported, since frameworks import more than they call."""

from collections.abc import Callable
from typing import NoReturn


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"gpupath's stand-in for flash-attn lacks {what}; install flash-attn itself"
    )


def lacking(*prefixes: str) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's `__getattr__`, for functions that stop by name when they are called."""

    def find(name: str) -> Callable[..., NoReturn]:
        if not name.startswith(prefixes):
            raise AttributeError(name)
        return lambda *_, **__: refuse(name)

    return find
