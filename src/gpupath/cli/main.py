"""The `gpupath` command."""

import signal
import sys

import typer

from gpupath.cli import (
    calibrate,
    cluster,
    collective,
    compare,
    cost,
    link,
    nic,
    record,
    replay,
    run,
    serve,
    share,
    sim,
    snapshot,
    tenant,
    trace,
    tune,
)
from gpupath.errors import InputError

EXIT_BAD_INPUT = 2

app = typer.Typer(
    help="Predict, observe and share the paths between GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=sim.SETTINGS)(sim.sim)
app.command()(replay.replay)
app.command(context_settings=sim.SETTINGS)(tune.tune)
app.command()(cost.cost)
app.command()(trace.trace)
app.command()(compare.compare)
app.command()(collective.collective)
app.command()(calibrate.calibrate)
app.command(context_settings=record.SETTINGS)(record.record)
app.command()(snapshot.snapshot)
app.command()(serve.serve)
app.command(context_settings=run.SETTINGS)(run.run)
app.add_typer(cluster.app, name="cluster")
app.add_typer(tenant.app, name="tenant")
app.add_typer(link.app, name="link")
app.add_typer(share.app, name="share")
app.add_typer(nic.app, name="nic")


def main() -> None:
    # So that a kill cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except InputError as error:
        print(f"gpupath: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
