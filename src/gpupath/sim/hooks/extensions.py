"""Describes the calls into native extensions, such as Transformer Engine, apex and DeepSpeed's.

Their kernels run outside any operator, so the driver sees only names. The tensors that go into a
call and come out of it say what the kernels move.
"""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from . import compiled, extension_attention

_ROUTERS = ("fused_topk_with_score_function_fwd", "fused_score_for_moe_aux_loss_fwd")


def _route(results: Any, logits: torch.Tensor, topk: int, *_: Any, **__: Any) -> None:
    """Transformer Engine's fused routers would send no token anywhere, so `topk` chooses."""
    results[1].zero_().scatter_(-1, logits.topk(topk).indices, True)


def _tensors_in(value: Any, *, look_inside: bool = True) -> Iterator[torch.Tensor]:
    """A quantized tensor is a wrapper, or a plain object, that holds the true ones."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item, look_inside=look_inside)
    elif isinstance(value, torch.Tensor) and not _is_wrapper(value):
        if value.is_cuda and value.layout == torch.strided:
            yield value
    elif look_inside:
        yield from _tensors_in(list(getattr(value, "__dict__", {}).values()), look_inside=False)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def _describe_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    """The Tensor of engine/ops.py."""
    return {
        "dtype": tensor.type().removeprefix("torch.cuda.").removesuffix("Tensor"),
        "itemsize": tensor.element_size(),
        "shape": tensor.shape,
        "strides": tensor.stride(),
    }


def _by_position(values: Iterable[Any]) -> dict[str, list[torch.Tensor]]:
    """Of a list of lists, as fused optimizers take, the second is named "2.1"."""
    named: dict[str, Any] = {}
    for position, value in enumerate(values):
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple):
            named |= {f"{position}.{index}": inner for index, inner in enumerate(value)}
        else:
            named[str(position)] = value
    return {name: held for name, value in named.items() if (held := list(_tensors_in(value)))}


class _Described:
    """An extension's function. Like the original it binds as no method, and copies as itself."""

    _torchdynamo_disable = True

    def __init__(self, observer: ctypes.CDLL, module: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._observer = observer
        self._function = function
        self._module = module
        self._multiplies = "gemm" in function.__name__

    def __reduce__(self) -> str:
        return self._function.__name__

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        result = None
        self._observer.gpupath_observer_open_call()
        try:
            result = self._function(*positional, **keywords)
        finally:
            # The observer keeps no product, yet a product's results need values too.
            has_launched = self._observer.gpupath_observer_call_has_launched() or self._multiplies
            text = self._describe([*positional, *keywords.values()], result) if has_launched else ""
            self._observer.gpupath_observer_close_call(text.encode())
        if self._function.__name__ in _ROUTERS:
            _route(result, *positional, **keywords)
        return result

    def _describe(self, values: list[Any], result: Any) -> str:
        passed = _by_position(values)
        old = {tensor.data_ptr() for held in passed.values() for tensor in held}
        outputs = [tensor for tensor in _tensors_in(result) if tensor.data_ptr() not in old]
        for output in outputs:
            compiled.fill_if_small(output, self._observer.gpupath_observer_make_up)
        function = self._function.__name__
        attention = extension_attention.read(f"{self._module}.{function}", sys._getframe(2))
        arguments = attention or {"extension": True, **passed}
        operator = {
            "name": f"{function} of {self._module}",
            "arguments": arguments,
            "outputs": outputs,
        }
        return json.dumps(operator, default=_describe_tensor)


def _is_built_on_torch(module: ModuleType) -> bool:
    if module.__name__.partition(".")[0] == "torch":
        return False
    # A lookup through a library's handle also searches the libraries that it needs.
    return hasattr(ctypes.CDLL(module.__file__, os.RTLD_NOLOAD | os.RTLD_LAZY), "THPVariableClass")


def _describe_calls(observer: ctypes.CDLL, module: ModuleType) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, BuiltinFunctionType):
            setattr(module, name, _Described(observer, module.__name__, value))
        elif isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            _describe_calls(observer, value)


def install(observer: ctypes.CDLL) -> None:
    """Hooks the loader, since extensions are often loaded by path and not by `import`."""
    run = ExtensionFileLoader.exec_module

    def run_then_hook(loader: ExtensionFileLoader, module: ModuleType) -> None:
        run(loader, module)
        if _is_built_on_torch(module):
            _describe_calls(observer, module)

    ExtensionFileLoader.exec_module = run_then_hook  # type: ignore[method-assign,assignment]
