"""A prediction as one HTML page that needs no network."""

import shlex

import jinja2
from plotly.offline import get_plotlyjs

from gpupath.engine.prediction import Run
from gpupath.report import plots, wording
from gpupath.units import format_bytes, format_seconds

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gpupath.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"bytes": format_bytes, "seconds": format_seconds}


def render_page(run: Run) -> str:
    prediction = run.prediction
    figures = {}
    if prediction.status == "ok" and len(run.timeline.operations):
        figures["streams"] = plots.streams_figure(run)
    if prediction.status != "failed" and prediction.memory.used_bytes:
        figures["memory"] = plots.memory_figure(run)
    return _templates.get_template("prediction.html").render(
        prediction=prediction,
        command=shlex.join(prediction.command),
        wording=wording,
        colours=plots.COLOURS,
        figures=figures,
        plotly=get_plotlyjs() if figures else "",
    )
