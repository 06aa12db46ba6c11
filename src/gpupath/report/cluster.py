"""Clusters in the terminal."""

from rich.console import Console
from rich.table import Table

from gpupath.cluster.summary import ClusterSummary, FabricSummary, HostSummary, PresetList
from gpupath.units import format_bytes


def print_presets(presets: PresetList, console: Console) -> None:
    table = Table("preset", "each host", box=None, pad_edge=False)
    for preset in presets.clusters:
        table.add_row(preset.name, preset.description)
    console.print(table)
    console.print("\nEach grows to any --gpus. --cluster also takes a cluster file.")


def print_cluster(cluster: ClusterSummary, console: Console) -> None:
    counts = [
        _count(cluster.hosts, "host"),
        _count(cluster.gpus, "GPU"),
        _count(cluster.nics, "NIC"),
        _count(cluster.switches, "network switch", "network switches"),
    ]
    console.print(f"{cluster.name}: {', '.join(counts)}", style="bold")
    if cluster.description:
        console.print(cluster.description)
    for host in cluster.host_kinds:
        _print_section(_count(host.count, "host"), _host_rows(host), console)
    if cluster.fabric:
        _print_section(f"{cluster.fabric.kind} fabric", _fabric_rows(cluster.fabric), console)
    if cluster.grows:
        console.print("\nIt grows to hold any job; --gpus N shows it at that size.")


def _print_section(title: str, rows: dict[str, str], console: Console) -> None:
    console.print(f"\n{title}", style="bold")
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(min_width=9)
    for label, text in rows.items():
        table.add_row(label, text)
    console.print(table)


def _host_rows(host: HostSummary) -> dict[str, str]:
    gpus = f"{host.gpus} x {host.gpu}, {format_bytes(host.memory_bytes)}, {host.power_limit_w:g} W"
    if host.used_gpus < host.gpus:
        gpus += f"; jobs use {host.used_gpus}"
    if host.from_data_sheet:
        gpus += "; from its data sheet, so weakly known"
    nvlink = (
        f"{host.nvlink} of {host.nvlink_domain_gpus} GPUs, {host.nvlink_gb_per_s:g} GB/s each way"
    )
    return {
        "GPUs": gpus,
        "NVLink": nvlink if host.nvlink_domain_gpus else "none",
        "host link": f"{host.host_link}, {host.host_link_gb_per_s:.0f} GB/s each way (modelled)",
        "NICs": f"{host.nics} x {host.nic_gbps:g} Gb/s, {host.network}" if host.nics else "none",
    }


def _fabric_rows(fabric: FabricSummary) -> dict[str, str]:
    ratio = f"{fabric.oversubscription:g}:1 oversubscribed"
    ratio = ratio if fabric.oversubscription > 1 else "not oversubscribed"
    if fabric.shape:
        return {
            "switches": f"{' x '.join(map(str, fabric.shape))}, one a host",
            "links": f"{fabric.uplink_gbps:,g} Gb/s to each neighbour, {ratio}",
            "routing": fabric.routing,
        }
    leaves = _count(fabric.leaves, "leaf", "leaves")
    if not fabric.spines:
        return {"switches": f"{leaves}, no spine"}
    return {
        "switches": f"{leaves}, {_count(fabric.spines, 'spine')}",
        "uplinks": f"{fabric.uplink_gbps:,g} Gb/s a leaf, {ratio}",
        "routing": fabric.routing,
    }


def _count(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
