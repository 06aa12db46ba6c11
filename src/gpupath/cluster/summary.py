"""A cluster in a few figures, for `gpupath cluster`."""

from dataclasses import dataclass

from gpupath.cluster.fabric import Torus
from gpupath.cluster.model import Cluster, HostKind
from gpupath.cluster.reader import presets


@dataclass(frozen=True)
class HostSummary:
    count: int
    gpu: str
    gpus: int
    used_gpus: int
    memory_bytes: int  # Of each GPU, as are the next figures.
    power_limit_w: float
    from_data_sheet: bool
    nvlink: str
    nvlink_gb_per_s: float
    nvlink_domain_gpus: int
    host_link: str
    host_link_gb_per_s: float
    nics: int
    nic_gbps: float
    network: str


@dataclass(frozen=True)
class FabricSummary:
    kind: str
    leaves: int  # In a torus, all of its switches.
    spines: int
    shape: tuple[int, ...]
    uplink_gbps: float  # All of one leaf's together; in a torus, one link.
    oversubscription: float
    routing: str


@dataclass(frozen=True)
class ClusterSummary:
    name: str
    description: str
    grows: bool
    hosts: int
    gpus: int
    nics: int
    switches: int  # Of the network: no NVSwitch and no PCIe bridge.
    host_kinds: tuple[HostSummary, ...]
    fabric: FabricSummary | None


@dataclass(frozen=True)
class Preset:
    name: str
    description: str


@dataclass(frozen=True)
class PresetList:
    clusters: tuple[Preset, ...]


def list_presets() -> PresetList:
    return PresetList(tuple(Preset(name, spec.description) for name, spec in presets().items()))


def summarise(cluster: Cluster) -> ClusterSummary:
    return ClusterSummary(
        name=cluster.name,
        description=cluster.description,
        grows=cluster.grows,
        hosts=len(cluster.hosts.kind),
        gpus=int(cluster.hosts.first_gpu[-1]),
        nics=len(cluster.nics.host),
        switches=cluster.fabric.switches,
        host_kinds=tuple(map(_host, cluster.kinds)),
        fabric=_fabric(cluster) if cluster.fabric.switches else None,
    )


def _host(kind: HostKind) -> HostSummary:
    spec, has_nvlink = kind.spec, kind.nvlink_bytes_per_s > 0
    return HostSummary(
        count=kind.count,
        gpu=kind.gpu.name,
        gpus=spec.gpus,
        used_gpus=kind.ranks,
        memory_bytes=kind.gpu.memory_bytes,
        power_limit_w=kind.gpu.power_limit_w,
        from_data_sheet=kind.gpu.from_data_sheet,
        nvlink=spec.nvlink if has_nvlink else "none",
        nvlink_gb_per_s=kind.nvlink_bytes_per_s / 1e9,
        nvlink_domain_gpus=kind.domain_hosts * spec.gpus if has_nvlink else 0,
        host_link="C2C" if spec.c2c_gb_per_s else f"PCIe {kind.gpu.pcie_generation}",
        host_link_gb_per_s=kind.host_link_bytes_per_s / 1e9,
        nics=spec.nics,
        nic_gbps=kind.nic_bytes_per_s * 8 / 1e9,
        network=spec.network,
    )


def _fabric(cluster: Cluster) -> FabricSummary:
    fabric, spec = cluster.fabric, cluster.fabric.spec
    if isinstance(fabric, Torus):
        leaves, spines, shape, rate = fabric.switches, 0, fabric.shape, fabric.link_bytes_per_s
    else:
        leaves, spines, shape = fabric.leaves, fabric.spines, ()
        rate = fabric.uplink_bytes_per_s if spines else 0
    routing = "dimension-order" if shape else spec.routing
    gbps = float(rate) * 8 / 1e9
    return FabricSummary(spec.kind, leaves, spines, shape, gbps, spec.oversubscription, routing)
