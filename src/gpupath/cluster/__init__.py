"""GPUs, NICs, switches and links."""

from gpupath.cluster.load import cluster_from_spec, load_cluster
from gpupath.cluster.model import Cluster

__all__ = ["Cluster", "cluster_from_spec", "load_cluster"]
