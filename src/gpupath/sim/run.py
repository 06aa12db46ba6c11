"""Runs a script on the virtual GPU and times what it recorded."""

import contextlib
import importlib
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from gpupath.cluster import Cluster, load_cluster
from gpupath.collectives import NcclSettings
from gpupath.engine.cohorts import RanksNeededError, first_of_each_kind, with_pipelines
from gpupath.engine.profile import load_profiles
from gpupath.engine.recording import Outcome, Program, Recording, Setting, save_recording
from gpupath.engine.timing import Engine
from gpupath.errors import InputError
from gpupath.sim import host_memory
from gpupath.sim.conversation import Conversation, SourceNeededError
from gpupath.sim.isolation import Allowances, Isolation
from gpupath.sim.job import Command
from gpupath.sim.launch import Launch
from gpupath.sim.options import Options
from gpupath.sim.process import RankProcess
from gpupath.sim.profiling import with_log_folder
from gpupath.sim.rehearsal.outside import find_command
from gpupath.sim.supervisor import Limits, Listener, Supervisor
from gpupath.units import format_names, format_ranks
from gpupath.vgpu.build import build_for, cache_folder
from gpupath.vgpu.interpreter import inspect_interpreter

if TYPE_CHECKING:
    from gpupath.engine.prediction import Run

MAX_LIVE_RANKS = 64
MAX_LOADER_TIME_S = 3600
# Ranks started only for the values that they send. More come of a loop over every rank.
_MOST_ADDED_SOURCES = 2


def prepare(words: Sequence[str], options: Options, listener: Listener) -> Launch:
    """Checks all input, before any long work."""
    if sys.platform != "linux":
        raise InputError("sim needs Linux; record there with --record, and replay anywhere")
    for flag, value in (
        ("--steps", options.steps),
        ("--host-memory", options.host_memory_bytes),
        ("--timeout", options.timeout_s),
        ("--expert-skew", options.expert_skew),
    ):
        if value is not None and not value >= 1:
            raise InputError(f"{flag} is {value:g}; give 1 or more")
    if not 0 <= options.loader_time_s <= MAX_LOADER_TIME_S:
        raise InputError(
            f"--loader-time is {options.loader_time_s:g}; give 0 to {MAX_LOADER_TIME_S} s"
        )
    command, preparation = find_command(
        words, options, lambda data: listener.output(data, is_error=True)
    )
    cluster = _load_cluster(command, options)
    environment = {**command.environment, "GPUPATH_EXPERT_SKEW": str(options.expert_skew)}
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "cudaMallocAsync" in environment.get(name, ""):
            raise InputError(f"{name} asks for cudaMallocAsync, which is not emulated; drop that")
    interpreter = inspect_interpreter(
        options.python or command.python or sys.executable,
        command.target if command.is_module_here else None,
    )
    return Launch(
        command,
        cluster,
        interpreter,
        build_for(interpreter, listener.progress),
        environment,
        options,
        preparation,
    )


def run_script(words: Sequence[str], options: Options, listener: Listener) -> "Run":
    launch = prepare(words, options, listener)
    cluster = launch.cluster
    nccl_environment = {
        name: value for name, value in launch.base_environment.items() if name.startswith("NCCL_")
    }
    profiles = load_profiles(options.profiles, cluster)
    settings = NcclSettings.from_environment(nccl_environment)
    live_ranks = _live_ranks(cluster, options.live)
    outcome = None
    sources_left = _MOST_ADDED_SOURCES
    while outcome is None:
        engine = Engine(cluster, settings, live_ranks, profiles)
        conversation = Conversation(engine, options.steps, may_add_sources=sources_left > 0)
        try:
            with with_log_folder(launch) as logged:
                outcome = _run_ranks(logged, conversation, options, listener)
        except RanksNeededError as needed:
            # They cannot join late, since the engine never goes back in time.
            live_ranks = _live_ranks(cluster, [*with_pipelines(cluster, live_ranks, needed.ranks)])
            sources_left -= isinstance(needed, SourceNeededError)
            again = f"ranks send to each other, so starting again with {format_ranks(live_ranks)}"
            listener.output(f"gpupath: {again}\n".encode(), is_error=True)

    notes = [*launch.command.notes, *outcome.notes]
    first = conversation.speakers[live_ranks[0]]
    if first.was_stopped and options.steps is None:
        notes.append(f"The script was stopped after {first.updates - 1} steps; --steps sets that.")
    if launch.command.nodes not in (None, cluster.host_of(cluster.world_size - 1) + 1):
        notes.append(f"--gpus {cluster.world_size} overrode the launch line's number of nodes.")
    recording = Recording(
        command=launch.command.python_arguments,
        torch_version=launch.interpreter.torch_version,
        setting=Setting(cluster.spec, cluster.world_size, nccl_environment, profiles),
        outcome=msgspec.structs.replace(outcome, notes=tuple(notes)),
        programs=[Program(rank, conversation.speakers[rank].events) for rank in live_ranks],
    )
    listener.progress("writing the report")
    from gpupath.engine.predict import predict
    from gpupath.engine.summary import on_sound_links, summarise

    run = predict(recording, engine)
    if options.record:
        summary = summarise(run, on_sound_links(cluster))
        save_recording(msgspec.structs.replace(recording, summary=summary), options.record)
    return run


def _load_cluster(command: Command, options: Options) -> Cluster:
    def load(gpus: int | None) -> Cluster:
        return load_cluster(
            options.cluster,
            gpus=gpus,
            gpu=options.gpu,
            gpus_per_node=command.gpus_per_node,
            power_limit_w=options.power_limit_w,
            nic_gbps=options.nic_gbps,
            oversubscription=options.oversubscription,
        )

    if options.gpus is not None or not (command.nodes or command.gpus_per_node):
        return load(options.gpus)
    return load((command.nodes or 1) * (command.gpus_per_node or len(load(None).ranks_on(0))))


def _live_ranks(cluster: Cluster, asked: Sequence[int] | Literal["all"]) -> list[int]:
    everyone = range(cluster.world_size)
    ranks: Iterable[int] = everyone if asked == "all" else asked
    live = sorted({*first_of_each_kind(cluster), *ranks})
    if strangers := [rank for rank in live if rank not in everyone]:
        raise InputError(f"--live names rank {strangers[0]}; ranks go from 0 to {everyone[-1]}")
    if len(live) > MAX_LIVE_RANKS:
        raise InputError(
            f"the run needs {len(live)} live ranks, and the limit is {MAX_LIVE_RANKS}; name fewer "
            "with --live, or shorten the pipeline"
        )
    return live


def _run_ranks(
    launch: Launch, conversation: Conversation, options: Options, listener: Listener
) -> Outcome:
    ranks = list(conversation.engine.hosts)
    cap_bytes = options.host_memory_bytes or host_memory.default_cap_bytes(len(ranks))
    launch.compiled.mkdir(exist_ok=True)
    own_folders = filter(None, [launch.compiled, launch.log_folder])
    allowances = Allowances((*options.allow_write, *own_folders), options.allow_network)
    with (
        tempfile.TemporaryDirectory(prefix="run-", dir=cache_folder()) as scratch,
        Isolation(allowances, Path(scratch)) as isolation,
    ):
        launch = launch.prepared_in(isolation)
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(
                    contextlib.closing(RankProcess(rank, launch, isolation, cap_bytes))
                )
                for rank in ranks
            ]
            # Slow to load, so it is loaded while the ranks import PyTorch.
            importlib.import_module("gpupath.engine.predict")
            limits = Limits(cap_bytes, options.timeout_s)
            supervisor = Supervisor(processes, conversation, limits, listener)
            outcome = supervisor.run()

        notes = list(outcome.notes)
        caches = cache_folder().parent
        if lost := [str(path) for path in isolation.discarded() if caches not in path.parents]:
            notes.append(
                f"What the script wrote was thrown away: {format_names(lost, most=3)}. "
                "--allow-write DIR keeps it."
            )
        if outcome.status == "failed" and outcome.rank is not None:
            tail = supervisor.error_tails[outcome.rank].decode(errors="replace")
            notes += filter(None, [isolation.explain_failure(tail)])
    return msgspec.structs.replace(outcome, notes=tuple(notes))
