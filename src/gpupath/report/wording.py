"""What the terminal and the page both say about a prediction."""

from dataclasses import dataclass

from gpupath.engine.prediction import Prediction
from gpupath.report.terminal import Listing
from gpupath.units import format_bytes, format_names, format_seconds

_NOTABLE_SHARE = 0.002  # Of the GPU's memory.

# Each one's label, and its field in a breakdown.
TIME_PARTS = {
    "compute": ("compute", "compute_s"),
    "communication": ("exposed communication", "exposed_communication_s"),
    "host_copy": ("copies to and from the host", "host_copy_s"),
    "host": ("host-bound", "host_bound_s"),
    "idle": ("idle", "idle_s"),
}
MEMORY_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "communication": "communication buffers",
    "other": "other tensors",
    "cache": "allocator cache",
    "context": "CUDA context",
    "nccl": "NCCL",
    "libraries": "cuBLAS and cuDNN",
}


@dataclass(frozen=True)
class Share:
    key: str
    label: str
    amount: str
    fraction: float


def hardware(prediction: Prediction) -> str:
    gpus = " + ".join(f"{count:,} x {kind}" for kind, count in prediction.gpus.items())
    return f"{gpus} ({prediction.cluster})"


def verdict(prediction: Prediction) -> tuple[str, str]:
    """The answer in a word or three, and the figures behind it."""
    memory = prediction.memory
    used = f"{format_bytes(memory.used_bytes)} of {format_bytes(memory.capacity_bytes)}"
    if prediction.status == "failed":
        return "Failed", prediction.error or ""
    if memory.failed_request_bytes is None and prediction.change and not memory.headroom_bytes:
        return (
            "May fit",
            f"all {format_bytes(memory.capacity_bytes)}, if the allocator frees its cache",
        )
    if memory.failed_request_bytes is None:
        return "Fits", f"{used} at the peak, {format_bytes(memory.headroom_bytes)} to spare"
    wanted = format_bytes(memory.failed_request_bytes)
    short = f", at least {format_bytes(-memory.headroom_bytes)} short" * (memory.headroom_bytes < 0)
    return "Does not fit", f"rank {memory.rank} asked for {wanted} with {used} in use{short}"


def change_title(prediction: Prediction) -> str:
    if not (change := prediction.change):
        return ""
    recorded = format_seconds(change.recorded_s)
    if not change.moved:
        return f"As recorded ({recorded}): nothing that changed is a limit"
    if change.slowdown < 1:
        return f"{1 / change.slowdown:.2f} times as fast as recorded ({recorded})"
    return f"{change.slowdown:.2f} times as long as recorded ({recorded})"


def change_points(prediction: Prediction) -> list[str]:
    labels = {field: label for label, field in TIME_PARTS.values()}
    return [
        f"{labels[f'{shift.part}_s'].capitalize()}: {format_seconds(shift.recorded_s)} to "
        f"{format_seconds(shift.time_s)}. {shift.why}"
        for shift in (prediction.change.moved if prediction.change else ())
    ]


def time_title(prediction: Prediction) -> str:
    return f"Where {'the run' if prediction.step_time_s is None else 'a step'} goes"


def memory_title(prediction: Prediction) -> str:
    moment = "when it ran out" if prediction.status == "out_of_memory" else "at its peak"
    return f"Memory of rank {prediction.memory.rank} {moment}"


def time_shares(prediction: Prediction) -> list[Share]:
    times_s = vars(prediction.breakdown)
    parts = [(key, label, times_s[field]) for key, (label, field) in TIME_PARTS.items()]
    total_s = sum(seconds for *_, seconds in parts) or 1
    return [Share(key, label, format_seconds(s), s / total_s) for key, label, s in parts]


def memory_shares(prediction: Prediction) -> list[Share]:
    """As fractions of the GPU's capacity."""
    memory = prediction.memory
    shares = []
    for kind, size in memory.by_kind_bytes.items():
        most = memory.most_by_kind_bytes.get(kind, size)
        is_more = most - size > _NOTABLE_SHARE * memory.capacity_bytes
        label = MEMORY_LABELS[kind] + f" (up to {format_bytes(most)})" * is_more
        if size or is_more:
            shares.append(Share(kind, label, format_bytes(size), size / memory.capacity_bytes))
    return shares


def listings(prediction: Prediction) -> list[Listing]:
    operators = Listing(
        "Costliest operators",
        ("operator", "kind", "basis", "calls", "time"),
        [
            (
                op.name.removeprefix("aten::"),
                op.category,
                op.basis,
                f"{op.count:,}",
                format_seconds(op.time_s),
            )
            for op in prediction.costliest_ops
        ],
        text_columns=3,
    )
    collectives = Listing(
        "Costliest collectives, hidden time included",
        ("collective", "algorithm", "ranks", "size", "calls", "time"),
        [
            (
                *(call.op, call.algorithm, f"{call.ranks:,}", format_bytes(call.size_bytes)),
                *(f"{call.count:,}", format_seconds(call.time_s)),
            )
            for call in prediction.costliest_collectives
        ],
        text_columns=2,
    )
    ranks = Listing(
        "Timed ranks; in a pipeline, idle time is the bubble",
        ("rank", "stands for", "compute", "exposed", "idle", "reserved", "to spare"),
        [
            (
                *(str(live.rank), f"{live.stands_for:,}"),
                *map(
                    format_seconds,
                    (
                        live.breakdown.compute_s,
                        live.breakdown.exposed_communication_s,
                        live.breakdown.idle_s,
                    ),
                ),
                *map(format_bytes, (live.peak_reserved_bytes, live.headroom_bytes)),
            )
            for live in prediction.by_rank
            if len(prediction.by_rank) > 1
        ],
        text_columns=1,
    )
    return [listing for listing in (ranks, operators, collectives) if listing.rows]


def likely_range(prediction: Prediction) -> str:
    if not (likely := prediction.step_time_range):
        return ""
    span = f"{format_seconds(likely.low_s)} to {format_seconds(likely.high_s)}"
    wider = f", and wider for {format_names(likely.widened_for)}" if likely.widened_for else ""
    return f"Likely {span}, judged by published runs{wider}"


def trust(prediction: Prediction) -> str:
    return (
        f"Times are modelled, and {prediction.weakly_known_share:.0%} of kernel time rests on "
        "weakly known costs. Memory is emulated, by PyTorch's own allocator."
    )
