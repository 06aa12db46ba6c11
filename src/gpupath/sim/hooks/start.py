"""Installs the hooks: the clocks at once, the rest when the script has imported torch."""

import atexit
import ctypes
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import SETTINGS_VARIABLE, clocks, link


class _AfterImport:
    """A finder that calls `then` once module `name` has run."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name = name
        self._then = then
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_then_hook(module: ModuleType) -> None:
                run(module)
                self._then()

            spec.loader.exec_module = run_then_hook  # type: ignore[method-assign]
        return spec


def _after_import(name: str, then: Callable[[], None]) -> None:
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def start() -> None:
    """With no socket in its settings the rank is neither observed nor timed."""
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    is_timed = settings["socket"] is not None

    def hook_torch() -> None:
        from . import checkpoints, groups, shortcuts

        groups.install(settings["rank"], settings["world_size"], settings["local_rank"])
        _after_import(shortcuts.FSDP_MODULE, shortcuts.cut_shards_lazily)
        _after_import(checkpoints.PLANNER_MODULE, checkpoints.accept_mirrored_plans)
        if is_timed:
            _observe(settings["observer"])

    if is_timed:
        link.attach(settings["socket"])
        clocks.install()
    _after_import("torch", hook_torch)


def _observe(library: str) -> None:
    import torch

    from . import compiled, steps, tags

    observer = ctypes.CDLL(library)
    observer.gpupath_observer_start()

    def track_allocations() -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise RuntimeError("gpupath emulates only PyTorch's native allocator backend")
        observer.gpupath_observer_track_allocations()

    torch.cuda._lazy_call(track_allocations)  # type: ignore[no-untyped-call]

    def finish() -> None:
        tags.find_owners_once()
        observer.gpupath_observer_finish()
        link.settle()

    atexit.register(finish)
    steps.install(finish)
    tags.install()
    describe = observer.gpupath_observer_describe_kernels
    _after_import(compiled.INDUCTOR_MODULE, lambda: compiled.hook_inductor(describe))
    _after_import(compiled.TRITON_MODULE, lambda: compiled.hook_triton(describe))
