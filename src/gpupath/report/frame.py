"""What the HTML pages share. Each holds its own copy of Plotly, and so needs no network."""

from collections.abc import Mapping

import jinja2
from plotly.offline import get_plotlyjs

from gpupath.units import format_bytes, format_seconds

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gpupath.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"bytes": format_bytes, "seconds": format_seconds}


def render(template: str, figures: Mapping[str, object], **values: object) -> str:
    """Each figure is drawn into the element that has its name for an id."""
    plotly = get_plotlyjs() if figures else ""
    return _templates.get_template(template).render(figures=figures, plotly=plotly, **values)
