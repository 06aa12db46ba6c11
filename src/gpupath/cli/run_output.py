"""The outputs and exit status that `sim` and `replay` share."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpupath.cli.output import STDOUT, console_beside, write_json
from gpupath.files import check_writable, write_atomically

if TYPE_CHECKING:
    from gpupath.engine.prediction import Run

_EXIT_STATUS = {"ok": 0, "failed": 1, "out_of_memory": 3}

TimelineFlag = Annotated[
    Path | None,
    typer.Option("--timeline", metavar="FILE", help="Write a trace for ui.perfetto.dev."),
]


def begin_run(json: Path | None, *others: Path | None) -> None:
    """Check that the outputs can be written."""
    gc.disable()  # A run makes millions of objects, and keeps them to its end.
    for path in (None if json == STDOUT else json, *others):
        if path is not None:
            check_writable(path)


def finish_run(run: "Run", json: Path | None, html: Path | None, timeline: Path | None) -> None:
    from gpupath.report.prediction import print_prediction

    print_prediction(run.prediction, console_beside(json))
    write_json(run.prediction, json)
    if html:
        from gpupath.report.page import render_page

        write_atomically(html, render_page(run).encode())
    if timeline:
        from gpupath.report.perfetto import render_trace

        write_atomically(timeline, render_trace(run.timeline))
    raise typer.Exit(_EXIT_STATUS[run.prediction.status])
