"""`gpupath replay`."""

from pathlib import Path
from typing import Annotated

import typer

from gpupath.cli.output import HtmlFlag, JsonFlag
from gpupath.cli.run_output import TimelineFlag, begin_run, finish_run


def replay(
    recording: Annotated[Path, typer.Argument(help="A file from `gpupath sim --record`.")],
    json: JsonFlag = None,
    html: HtmlFlag = None,
    timeline: TimelineFlag = None,
) -> None:
    """Report on a recorded run again. Needs neither PyTorch nor the script."""
    from gpupath.engine.replay import replay_file

    begin_run(json, html, timeline)
    finish_run(replay_file(recording), json, html, timeline)
