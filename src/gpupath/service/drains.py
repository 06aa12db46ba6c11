"""`gpupath link`."""

from pathlib import Path

from gpupath.cluster import cluster_from_spec
from gpupath.cluster.links import Links
from gpupath.service.store import Store


def set_drained(state: Path | None, name: str, *, is_drained: bool) -> str:
    """Both directions, whose names it returns. A colon may stand for the arrow."""
    store = Store(state)
    links = Links(cluster_from_spec(store.cluster(), gpus=None))
    link = links.find(name.strip() if "->" in name else name.strip().replace(":", "->"))
    names = [links.name(link), links.name(link ^ 1)]
    store.set_drained(names, is_drained)
    return " and ".join(names)
