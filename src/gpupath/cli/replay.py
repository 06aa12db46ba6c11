"""`gpupath replay`."""

from pathlib import Path
from typing import Annotated

import typer

from gpupath.cli.output import HtmlFlag, JsonFlag, ProfileFlag
from gpupath.cli.run_output import TimelineFlag, begin_run, finish_run


def replay(
    recording: Annotated[Path, typer.Argument(help="A file from `gpupath sim --record`.")],
    profile: ProfileFlag = None,
    json: JsonFlag = None,
    html: HtmlFlag = None,
    timeline: TimelineFlag = None,
) -> None:
    """Report on a recorded run again. Needs neither PyTorch nor the script."""
    from gpupath.engine.replay import replay_file

    begin_run(json, html, timeline)
    finish_run(replay_file(recording, profile or ()), json, html, timeline)
