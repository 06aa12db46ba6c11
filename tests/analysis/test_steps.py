import pytest

from gpupath.analysis.steps import Breakdown, break_down, steady_step
from gpupath.timeline import Activity, Operation, Track
from gpupath.timeline.tables import Timeline

S = 10**9


def timeline_of(step_ends_s, spans=()):
    track = Track(0, (0,), "gpu", 1, 1.0, tuple(end * S for end in step_ends_s), 100 * S)
    rows = [Operation(0, 0, start * S, end * S, activity, "") for activity, start, end in spans]
    return Timeline.from_rows([track], rows, [])


@pytest.mark.parametrize(
    ("step_ends_s", "steady"),
    [((), None), ((5,), None), ((5, 9), 0), ((5, 6, 9), 1), ((0, 9, 12, 32, 34), 1)],
)
def test_the_steady_step_is_neither_the_first_nor_an_outlier(step_ends_s, steady):
    assert steady_step(timeline_of(step_ends_s)) == steady


def test_each_moment_of_a_step_is_counted_once():
    spans = [
        (Activity.COMPUTE, 5, 14),  # From before the step.
        (Activity.COMPUTE, 12, 13),
        (Activity.COMMUNICATION, 13, 17),
        (Activity.HOST_COPY, 16, 19),
        (Activity.IDLE, 11, 20),
        (Activity.COMPUTE, 29, 40),
    ]
    timeline = timeline_of((10, 30), spans)
    assert break_down(timeline, timeline.tracks[0], 0) == Breakdown(
        compute_s=5, exposed_communication_s=3, host_copy_s=2, host_bound_s=9, idle_s=1
    )
