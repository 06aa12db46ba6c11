"""Keeps a live rank from launching a job of its own, whose ranks would all really start."""

import sys
from typing import NoReturn

MODULE = "torch.distributed.launcher.api"


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "this script calls torchrun itself; give gpupath the torchrun line that it would run"
    )


def refuse_launches() -> None:
    vars(sys.modules[MODULE])["launch_agent"] = _refuse
