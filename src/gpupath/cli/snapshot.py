"""`gpupath snapshot`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from gpupath.cli.output import HtmlFlag, JsonFlag
from gpupath.cli.run_output import begin_run
from gpupath.cli.trace import finish_trace
from gpupath.gather.options import Options
from gpupath.report.progress import ProgressLine


def snapshot(
    job: Annotated[str | None, typer.Option(metavar="ID", help="A Slurm job.")] = None,
    selector: Annotated[
        str | None, typer.Option(metavar="LABELS", help="Kubernetes pods, such as job-name=train.")
    ] = None,
    namespace: Annotated[str | None, typer.Option(metavar="NAME", help="Of those pods.")] = None,
    hosts: Annotated[
        str | None, typer.Option(metavar="LIST", help="Hosts to reach by ssh; ranges as in Slurm.")
    ] = None,
    remote_shell: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="What to reach them with instead.")
    ] = None,
    pid: Annotated[
        str | None,
        typer.Option("--pid", metavar="[HOST:]PID", help="A rank of the job, if several jobs run."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For the evidence.", show_default="snapshot-DATE-TIME"),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a host may be silent.")
    ] = Options.timeout_s,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="Between the two samples of the job.")
    ] = Options.interval_s,
    json: JsonFlag = None,
    html: HtmlFlag = None,
) -> None:
    """Name the rank that hangs a job now, on this host unless told where. The job runs on."""
    from gpupath.gather.run import gather
    from gpupath.trace.explain import explain

    options = Options(
        job=job,
        selector=selector,
        namespace=namespace,
        hosts=hosts,
        remote_shell=remote_shell,
        pid=pid,
        timeout_s=timeout,
        interval_s=interval,
    )
    folder = output or Path(time.strftime("snapshot-%Y%m%d-%H%M%S"))
    begin_run(json, html, None)
    with ProgressLine(sys.stderr.buffer) as line:
        gather(folder, options, line.progress)
        line.erase()
        print(f"gpupath: the evidence is in {folder}", file=sys.stderr)
        explained = explain([folder], progress=line.progress)
    finish_trace(explained, json, html)
