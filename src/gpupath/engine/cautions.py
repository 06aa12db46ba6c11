"""The warnings of a prediction."""

import statistics
from collections.abc import Iterator

import polars as pl

from gpupath.analysis.steps import Breakdown, steady_steps, step_times_s
from gpupath.analysis.traffic import Traffic
from gpupath.cluster import Cluster
from gpupath.collectives import unmeasured_parts
from gpupath.engine import events as ev
from gpupath.engine.costs import Basis
from gpupath.engine.history import History
from gpupath.timeline.tables import Timeline
from gpupath.units import format_names, format_seconds

_HOST_BOUND_SHARE = 0.2
_UNEVEN_SHARE = 0.1
_MENDS = {
    "cudnn": "With torch.backends.cudnn.enabled = False, PyTorch uses slower kernels of its own.",
    **dict.fromkeys(("cusolver", "cufft", "cusparse"), "Run that operator on the CPU."),
}


def from_ranks(histories: list[History]) -> list[str]:
    """What the ranks themselves reported."""
    remarks = [remark for history in histories for remark in history.comments]
    lines = list(dict.fromkeys(r.text for r in remarks if isinstance(r, ev.Notice)))
    if refused := sorted({r.call for r in remarks if isinstance(r, ev.Refused)}):
        mends = {
            text for prefix, text in _MENDS.items() for call in refused if call.startswith(prefix)
        }
        lines.append(
            " ".join(
                [
                    f"The virtual GPU does not emulate, and so refused: {format_names(refused)}.",
                    *sorted(mends),
                ]
            )
        )
    return lines


def about_model(cluster: Cluster, timeline: Timeline, traffic: Traffic) -> Iterator[str]:
    """What the model itself does not know."""
    unpriced = timeline.operations.filter(pl.col("basis") == Basis.UNPRICED)["name"]
    if len(unpriced):
        yield (
            f"No cost model knows {format_names(unpriced.unique().sort().to_list())}. They were "
            "charged only their launches and any bytes seen, so the time is too low."
        )
    gpus = (cluster.gpu_of(track.rank) for track in timeline.tracks)
    for name in sorted({gpu.name for gpu in gpus if gpu.from_data_sheet}):
        yield f"{name} is known only from its data sheet, so its costs are weakly known."
    if traffic.ops:
        yield from (f"Communication: {part}." for part in unmeasured_parts(cluster))
    if traffic.unlisted:
        yield f"`pairs` leaves out {format_names(traffic.unlisted)}, which has too many to list."


def about_result(timeline: Timeline, step: int | None, breakdown: Breakdown) -> Iterator[str]:
    """How to read a run that ended well."""
    if sum(len(track.ranks) for track in timeline.tracks) > 1 and not timeline.transfers:
        yield "The script ran no collective, so this is one GPU's work, whatever --gpus says."
    if step is None:
        yield (
            "There is no step time, since a step runs from one optimizer update to the next and "
            "the script made fewer than two. The times cover the whole run."
        )
        return
    times_s = step_times_s(timeline.tracks[0])
    steady_s = [times_s[index] for index in steady_steps(timeline)]
    mean_s = statistics.fmean(steady_s)
    if any(step in track.unsteady_steps for track in timeline.tracks):
        yield "Every step seems to evaluate or to save as well, so the step time includes that."
    if abs(mean_s - times_s[step]) > _UNEVEN_SHARE * times_s[step]:
        yield (
            f"The steps differ: the report is of the median, the mean is {format_seconds(mean_s)} "
            f"and the longest {format_seconds(max(steady_s))}."
        )
    if breakdown.host_bound_s > _HOST_BOUND_SHARE * times_s[step]:
        yield (
            f"The GPU waits for the host for {breakdown.host_bound_s / times_s[step]:.0%} of a "
            "step. Host time is a rough model, so trust this step time less."
        )
