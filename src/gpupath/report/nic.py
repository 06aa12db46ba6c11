"""The results of `gpupath nic`, in the terminal and as a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from rich.console import Console

from gpupath.nic.advice import region_text
from gpupath.nic.check import Device, Fleet, HostCheck
from gpupath.nic.husky import NEIGHBOURS, RESOURCES, VICTIMS
from gpupath.nic.isolate import Case, Isolation
from gpupath.nic.judge import Trial
from gpupath.nic.report_file import Anomaly, SearchResult
from gpupath.nic.workload import Nic
from gpupath.report.frame import render
from gpupath.report.terminal import Listing, print_listing, print_points, printable
from gpupath.units import format_bit_rate, format_bytes, format_count, format_names

Value = TypeVar("Value")
_SYMPTOMS = {
    "pause": "Pauses",
    "slow": "Low throughput",
    "loss": "Lost packets",
    "errors": "Failed requests",
    "corruption": "Wrong bytes",
}
_MARKS = {"pass": ".", "fail": "X", "skipped": "-"}


@dataclass(frozen=True)
class Page:
    headline: str
    is_well: bool
    basis: str
    listings: list[Listing] = field(default_factory=list)
    points: dict[str, list[str]] = field(default_factory=dict)
    matrix: list[list[Case | None]] = field(default_factory=list)  # By victim and neighbour.


def _shown(value: Value | None, form: Callable[[Value], str] = str) -> str:
    return "unknown" if value is None else form(value)


def _basis(nic: Nic, was_interrupted: bool = False) -> str:
    return f"All figures are {nic.kind}, on {nic.name}.{' It ended early.' * was_interrupted}"


def _device_row(device: Device) -> tuple[str, ...]:
    width, speed = device.pcie_width, device.pcie_gt_per_s
    return (
        device.name,
        device.state,
        device.kind,
        _shown(device.firmware) + (f" ({device.bulletin})" if device.firmware else ""),
        f"x{width} at {speed:g} GT/s" if width and speed else "unknown",
        _shown(device.acs_redirects, lambda redirects: "on" if redirects else "off"),
        f"{device.nearest_gpu} by {device.gpu_path}" if device.nearest_gpu else "-",
        _shown(device.numa_node),
        _shown(device.rate_gbps, "{:g} Gb/s".format),
        _shown(device.mtu_bytes),
    )


def host_page(host: HostCheck) -> Page:
    problems = [f"{device.name}: {each}" for device in host.devices for each in device.problems]
    if not host.devices:
        return Page(
            f"{host.host} has no RDMA device", False, "`search` and `isolate` can try --model."
        )
    header = (
        "device",
        "state",
        "figures",
        "firmware",
        "PCIe",
        "ACS",
        "nearest GPU",
        "NUMA",
        "rate",
        "MTU",
    )
    counters = [
        f"{device.name}: "
        + (
            ", ".join(f"{name} {count:,}" for name, count in device.counters.items() if count)
            or ("all 0" if device.counters else "unknown")
        )
        for device in host.devices
    ]
    devices = format_count(len(host.devices), "device")
    return Page(
        f"{devices} on {host.host}, with {format_count(len(problems), 'problem')}",
        not problems,
        "Nothing was changed, and no traffic was sent.",
        [Listing("Devices", header, list(map(_device_row, host.devices)), 7)],
        {"Problems": problems, "Counters of errors and pauses": counters},
    )


def fleet_page(fleet: Fleet) -> Page:
    odd = list(dict.fromkeys(each.host for each in fleet.differences))
    hosts = format_count(len(fleet.hosts), "host")
    rows = [(d.host, d.device, d.what, d.value, d.usual) for d in fleet.differences]
    problems = [
        f"{h.host} {d.name}: {each}" for h in fleet.hosts for d in h.devices for each in d.problems
    ]
    return Page(
        f"Of {hosts}, these differ: {format_names(odd)}" if odd else f"No difference among {hosts}",
        not (odd or problems),
        "Devices of one name are compared, as each host found them.",
        [Listing("Differences", ("host", "device", "what", "here", "usual"), rows, 5)] * bool(rows),
        {"Problems": problems},
    )


def _figures(trial: Trial) -> str:
    if trial.unable:
        return f"skipped: {trial.unable}"
    shares = {"paused": trial.paused_share, "lost": trial.lost_share}
    known = [f"{share:.2%} {name}" for name, share in shares.items() if share is not None]
    known += [f"{format_bytes(trial.verified_bytes)} verified"] * bool(trial.verified_bytes)
    packets = f"{(trial.mpps or 0) * 1e6:,.0f} packets/s"
    return ", ".join([format_bit_rate((trial.gbps or 0) * 1e9 / 8), packets, *known])


def trial_page(trial: Trial, nic: Nic) -> Page:
    verdict = (
        _SYMPTOMS[trial.symptom] if trial.symptom else "Not run" if trial.unable else "No anomaly"
    )
    return Page(f"{verdict}: {_figures(trial)}", not trial.symptom, _basis(nic))


def _anomaly_title(anomaly: Anomaly) -> str:
    return f"{_SYMPTOMS.get(anomaly.symptom, anomaly.symptom)}: {region_text(anomaly.conditions)}"


def _anomaly_points(anomaly: Anomaly) -> list[str]:
    like = f" It is like the published {', '.join(map(str, anomaly.published))}." * bool(
        anomaly.published
    )
    return [f"{_figures(anomaly.witness)}.{like}", anomaly.advice, anomaly.reproduce]


def search_page(result: SearchResult) -> Page:
    points = {
        f"{number}. {_anomaly_title(each)}": _anomaly_points(each)
        for number, each in enumerate(result.anomalies, start=1)
    }
    rows = [(each.name, each.verdict, _figures(each.trial)) for each in result.reruns]
    found = (
        format_count(len(result.anomalies), "anomaly", "anomalies")
        if result.anomalies
        else "No anomaly"
    )
    return Page(
        f"{found} in {format_count(result.trials, 'trial')}"
        + f", of which {result.skipped} were skipped" * bool(result.skipped),
        not result.anomalies,
        _basis(result.nic, result.was_interrupted),
        [Listing("Reruns", ("traffic", "anomaly", "figures"), rows, 3)] * bool(rows),
        points | {"Notes": result.notes},
    )


def isolation_page(result: Isolation) -> Page:
    failed = [each.resource for each in result.resources if each.verdict == "fail"]
    untested = [each.resource for each in result.resources if each.verdict == "untested"]
    rows = [
        (
            each.resource,
            each.verdict,
            str(each.cases),
            str(each.failures),
            _shown(each.worst_share_of_fair, "{:.0%}".format),
        )
        for each in result.resources
    ]
    failures = sorted(
        (c for c in result.cases if c.verdict == "fail"), key=lambda case: case.share_of_solo or 0
    )
    worst = {case.blamed: case for case in reversed(failures)}
    by_pair = {(case.victim, case.neighbour): case for case in result.cases}
    skipped = sorted({f"Skipped: {case.reason}." for case in result.cases if case.reason})
    headline = (
        f"Tenants are not isolated in: {', '.join(failed)}"
        if failed
        else "No neighbour takes more than is fair"
    )
    return Page(
        headline + f" (untested: {', '.join(untested)})" * bool(untested),
        not (failed or untested),
        f"{len(result.cases):,} of {result.all_cases:,} pairs, with tenants on separate "
        f"{result.nic.tenants_by}. {_basis(result.nic, result.was_interrupted)}",
        [
            Listing(
                "Resources",
                ("resource", "verdict", "cases", "failures", "worst, of fair share"),
                rows,
                2,
            )
        ],
        {
            "Worst cases": [
                f"{name}: {_case_text(worst[name])}" for name in RESOURCES if name in worst
            ],
            "Notes": skipped[:5],
        },
        [[by_pair.get((victim.name, each.name)) for each in NEIGHBOURS] for victim in VICTIMS],
    )


def _case_text(case: Case) -> str:
    outcome = (
        case.reason
        or f"keeps {case.share_of_solo:.0%} of its rate, and {case.fair_share:.0%} is fair"
    )
    return f"[{case.victim}] beside [{case.neighbour}]: {outcome}"


def _marks(cases: Sequence[Case | None], resource: str) -> str:
    own = (case for case, role in zip(cases, NEIGHBOURS, strict=True) if role.resource == resource)
    return "".join(_MARKS[case.verdict] if case else "?" for case in own)


def print_page(page: Page, console: Console) -> None:
    console.print(
        printable(page.headline), style="bold green" if page.is_well else "bold red", soft_wrap=True
    )
    console.print(printable(page.basis), soft_wrap=True)
    for listing in page.listings:
        print_listing(listing, console)
    rows = [
        (victim.name, *(_marks(cases, resource) for resource in RESOURCES))
        for victim, cases in zip(VICTIMS, page.matrix, strict=False)
        if any(cases)
    ]
    if rows:
        title = "Victims beside each neighbour (. pass, X fail, - skipped, ? not run)"
        print_listing(Listing(title, ("victim", *RESOURCES), rows, 6), console)
    for title, points in page.points.items():
        print_points(printable(title), points, console)


def render_page(page: Page) -> str:
    spans = {
        resource: sum(role.resource == resource for role in NEIGHBOURS) for resource in RESOURCES
    }
    rows = list(zip(VICTIMS, page.matrix, strict=False))
    return render("nic.html", {}, page=page, spans=spans, rows=rows, case_text=_case_text)
