"""`gpupath run`."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from gpupath.cluster import load_cluster
from gpupath.cluster.hostlists import HostIndex, expand_hosts
from gpupath.errors import InputError
from gpupath.files import built
from gpupath.network.nics import Nic, find_nics, pci_path, speed_mbps
from gpupath.planner.advice import Advice, advise
from gpupath.planner.client import Client, Unavailable
from gpupath.planner.messages import Request, Seat
from gpupath.planner.settings import Settings
from gpupath.planner.site import Site
from gpupath.processes import become

Say = Callable[[str], None]


def plugin_path(kind: str) -> Path:
    return built(f"launch/lib/libnccl-{kind}-gpupath.so")


def launch(
    command: Sequence[str],
    hosts: str | None,
    cluster: str | None,
    *,
    uses_net: bool,
    timeout_s: int,
    say: Say,
) -> NoReturn:
    """Becomes the command."""
    environment = dict(os.environ)
    nics = find_nics(environment)
    names = expand_hosts(hosts or environment.get("SLURM_JOB_NODELIST", ""))
    advice = _advice(names, cluster, environment, say)
    ordered = [names[place] for place in advice.order]
    if ordered:
        environment |= _rank_variables(ordered, _own_place(ordered, nics, environment), environment)
    if advice.rules:
        _offer(environment, "NCCL_TUNER_PLUGIN", str(plugin_path("tuner")), say)
        rules = (
            f"{r.ranks} {r.nodes} {r.least_bytes} {r.most_bytes} {r.algorithm}"
            for r in advice.rules
        )
        environment["GPUPATH_TUNER_RULES"] = " ".join(rules)
    if uses_net and nics:
        _offer(environment, "NCCL_NET_PLUGIN", str(plugin_path("net")), say)
        environment["GPUPATH_NET"] = _net_setting(Settings.read(environment), timeout_s, nics)
        if any(nic.device for nic in nics):
            # With LL a GPU reads flags while chunks still land, which is unproven here.
            _offer(environment, "NCCL_PROTO", "Simple", say)
    elif uses_net:
        say("no NIC is up on this host, so NCCL keeps its own network")

    words = [word.replace("{node_rank}", environment.get("NODE_RANK", "0")) for word in command]
    become(words, environment, "gpupath run -- torchrun train.py")


def _advice(
    names: Sequence[str], cluster: str | None, environment: Mapping[str, str], say: Say
) -> Advice:
    if len(set(names)) < len(names):
        raise InputError("--hosts names a host twice; name each once")
    as_given = Advice(tuple(range(len(names))))
    request = Request(tuple(Seat(name, (name,)) for name in names))
    has_service = bool(environment.get("GPUPATH_SERVICE", "").strip())
    if not names or not (cluster or has_service):
        needed = "--cluster or GPUPATH_SERVICE" if names else "--hosts"
        say(f"ranks keep their order; to choose a better one, give {needed}")
        return as_given
    if cluster:
        return advise(Site(load_cluster(cluster)), request)
    try:
        return Client(environment, request).advice()
    except Unavailable as error:
        say(f"{error}. Ranks keep their order")
        return as_given


def _own_place(hosts: Sequence[str], nics: Sequence[Nic], environment: Mapping[str, str]) -> int:
    index = HostIndex(hosts)
    own = [
        environment.get("GPUPATH_HOST"),
        environment.get("SLURMD_NODENAME"),
        socket.gethostname(),
    ]
    places = (index.find(name) for name in [*own, *(nic.address for nic in nics)] if name)
    place = next((place for place in places if place is not None), None)
    if place is None:
        raise InputError(
            f"this host, {socket.gethostname()}, is not among the job's; run `gpupath run` on each "
            "of them, and set GPUPATH_HOST where a host goes by another name"
        )
    return place


def _rank_variables(
    hosts: Sequence[str], place: int, environment: Mapping[str, str]
) -> dict[str, str]:
    variables = dict.fromkeys(("NODE_RANK", "PET_NODE_RANK"), str(place))
    variables["GPUPATH_HOSTS"] = ",".join(hosts)
    is_one_rank = {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= environment.keys()  # Not a launcher.
    if is_one_rank:
        size, local_rank = environment["WORLD_SIZE"], environment["LOCAL_RANK"]
        if not (size + local_rank).isdecimal() or int(size) % len(hosts):
            raise InputError(
                f"WORLD_SIZE={size} does not divide among {len(hosts)} hosts; ranks can be "
                "reordered only if each host has as many"
            )
        variables["RANK"] = str(place * (int(size) // len(hosts)) + int(local_rank))
    return variables


def _offer(environment: dict[str, str], name: str, value: str, say: Say) -> None:
    if environment.setdefault(name, value) != value:
        say(f"{name}={environment[name]} is kept, in place of {value}")


def _net_setting(settings: Settings, timeout_s: float, nics: Sequence[Nic]) -> str:
    """As native/nccl/net_devices.cpp reads it."""
    words = [int(settings.shares_memory), int(settings.borrows_nics), settings.relay, timeout_s]
    for nic in nics:
        words += [nic.name, nic.address, nic.device or "-", nic.port, nic.gid_index]
        words += [speed_mbps(nic), pci_path(nic) or "-"]
    return " ".join(map(str, words))
