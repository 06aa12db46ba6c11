"""The 21 victims and 52 neighbours of Husky (Kong et al., NSDI 2023)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpupath.nic.workload import ATOMIC_BYTES, Flow, Nic, Route, Traffic
from gpupath.units import GIB, KIB, MIB, format_count

RESOURCES = ("link", "pcie", "units", "caches", "errors")
_VERBS: tuple[Traffic, ...] = ("rc_write", "rc_send", "rc_read")
_SIZE_NAMES = {KIB: "KiB", MIB: "MiB", GIB: "GiB"}


@dataclass(frozen=True)
class Role:
    name: str
    flow: Flow
    resource: str = ""  # That a neighbour presses.

    def on(self, nic: Nic) -> Flow:
        """A NIC in software gets a small copy."""
        flow = self.flow
        mtu = min(flow.mtu, nic.largest_mtu)
        flow = replace(
            flow,
            mtu=mtu,
            sizes=(min(flow.sizes[0], mtu),) if flow.traffic == "ud_send" else flow.sizes,
        )
        if nic.kind != "emulated":
            return flow
        return replace(
            flow,
            threads=1,
            qps=-(-flow.qps // 32),
            mrs=min(flow.mrs, 16),
            mr_bytes=min(flow.mr_bytes, MIB),
            batch=min(flow.batch, 4),
            depth=min(flow.depth, 8),
            recv_depth=min(flow.recv_depth, 64),
            sizes=(min(flow.sizes[0], 64 * KIB),),
        )


def _size(size_bytes: int) -> str:
    unit = max((unit for unit in _SIZE_NAMES if size_bytes >= unit), default=1)
    return f"{size_bytes // unit} {_SIZE_NAMES.get(unit, 'B')}"


def _role(
    resource: str,
    traffic: Traffic,
    size: int,
    threads: int,
    qps: int,
    note: str = "",
    **fields: Any,
) -> Role:
    """Husky's processes are threads here, each with `qps` queue pairs."""
    fields.setdefault("batch", 16)
    flow = Flow(traffic, threads=threads, qps=threads * qps, sizes=(size,), **fields)
    return Role(f"{traffic} {_size(size)} {threads}x{qps}{', ' * bool(note)}{note}", flow, resource)


def _victims() -> Iterator[Role]:
    single: dict[str, Any] = {"batch": 1, "depth": 1, "recv_depth": 8}
    for verb in _VERBS:
        yield _role("", verb, 64 * KIB, 1, 1, batch=128, depth=256, recv_depth=256)
        yield _role("", verb, 8, 8, 16, recv_depth=32)
        yield _role("", verb, 4 * KIB, 4, 16, recv_depth=64)
        for size in (512, 4 * KIB):
            yield _role("", verb, size, 6, 16, "many QPs", **single)
            yield _role("", verb, size, 16, 6, "many MRs", mrs=256, mr_bytes=16 * size, **single)


def _neighbours() -> Iterator[Role]:
    shallow: dict[str, Any] = {"recv_depth": 64}
    for verb in _VERBS:
        yield _role("link", verb, MIB, 1, 16, **shallow)
        yield _role("link", verb, 4 * KIB, 4, 16, **shallow)
    for size in (129, 257):
        yield _role("pcie", "rc_write", size, 6, 16, **shallow)
    loops: tuple[Route, ...] = ("here", "there")
    for route in loops:
        yield _role("pcie", "rc_write", MIB, 1, 16, f"loopback {route}", route=route, **shallow)
    small: tuple[Traffic, ...] = (*_VERBS, "rc_swap", "rc_add")
    for verb, way in itertools.product(small, ("out", "in")):
        yield _role("units", verb, ATOMIC_BYTES, 8, 8, way, route=way, **shallow)
    for verb in _VERBS:
        yield _role("caches", verb, 512, 16, 32, "QP contexts", recv_depth=16)
        for count, size in ((4096, 512), (1024, MIB), (1, GIB)):
            yield _role(
                "caches",
                verb,
                512,
                4,
                4,
                f"{format_count(count, 'MR')} of {_size(size)}",
                mrs=count,
                mr_bytes=size,
                **shallow,
            )
    for size, own_domains, route in itertools.product((4 * KIB, MIB, GIB), (False, True), loops):
        flow = Flow("register", route, mr_bytes=size, sizes=(8,), own_domains=own_domains)
        domains = "many domains" if own_domains else "one domain"
        yield Role(f"registering {_size(size)}, {domains}, {route}", flow, "caches")
    deep: tuple[Traffic, ...] = ("ud_send", "uc_send", "rc_send", "rc_read")
    for verb in deep:
        yield _role("caches", verb, KIB, 4, 8, "deep queues", batch=64, depth=1024, recv_depth=1024)
    unready: tuple[tuple[Traffic, Route], ...] = (
        ("rc_send", "out"),
        ("rc_send", "in"),
        ("uc_send", "out"),
        ("ud_send", "out"),
    )
    for verb, route in unready:
        yield _role(
            "errors", verb, KIB, 1, 4, f"receiver not ready, {route}", route=route, recv_depth=0
        )


VICTIMS = tuple(_victims())
NEIGHBOURS = tuple(sorted(_neighbours(), key=lambda role: RESOURCES.index(role.resource)))
