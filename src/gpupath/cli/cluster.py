"""`gpupath cluster`."""

from typing import Annotated

import typer

from gpupath.cli.output import JsonFlag, console_beside, write_json

app = typer.Typer(help="List the preset clusters, or describe one.", no_args_is_help=True)


@app.command("list")
def list_clusters(json: JsonFlag = None) -> None:
    """List the presets that --cluster takes."""
    from gpupath.cluster.summary import list_presets
    from gpupath.report.cluster import print_presets

    presets = list_presets()
    print_presets(presets, console_beside(json))
    write_json(presets, json)


@app.command()
def show(
    cluster: Annotated[str, typer.Argument(metavar="NAME|FILE", help="A preset or a file.")],
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="Grow it to hold this many GPUs.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(metavar="KIND", help="Swap the kind of GPU.")] = None,
    json: JsonFlag = None,
) -> None:
    """Describe a preset, or check and describe a cluster file."""
    from gpupath.cluster import load_cluster
    from gpupath.cluster.summary import summarise
    from gpupath.report.cluster import print_cluster

    summary = summarise(load_cluster(cluster, gpus=gpus, gpu=gpu))
    print_cluster(summary, console_beside(json))
    write_json(summary, json)
