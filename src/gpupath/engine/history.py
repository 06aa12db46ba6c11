"""What happened to a cohort, with times."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpupath.engine import events as ev
from gpupath.timeline import Activity, Operation


@dataclass
class History:
    operations: list[Operation] = field(default_factory=list)
    remarks: list[ev.Remark | ev.StepEnd] = field(default_factory=list)
    # How many remarks came before the first GEMM or the like: those are of setting up.
    setup_remarks: int | None = None
    _kernel_streams: list[int] = field(default_factory=list)
    _moments: list[tuple[int, int]] = field(default_factory=list)

    def note_kernel(self, stream: int) -> None:
        self._kernel_streams.append(stream)

    def note(self, remark: ev.Remark | ev.StepEnd, host_ns: int) -> None:
        self.remarks.append(remark)
        self._moments.append((host_ns, len(self._kernel_streams)))

    def steps_with_asides(self) -> frozenset[int]:
        step, found = -1, set()
        for remark in self.remarks:
            step += isinstance(remark, ev.StepEnd)
            if isinstance(remark, ev.Aside):
                found.add(step)
        return frozenset(found)

    def remark_times_ns(self) -> Iterator[int]:
        """When the GPU reached each remark. The host may have made it a whole pass earlier."""
        ends_ns: dict[int, deque[int]] = defaultdict(deque)
        for operation in self.operations:
            if operation.activity is Activity.COMPUTE:
                ends_ns[operation.stream].append(operation.end_ns)
        issued = (ends_ns[s].popleft() if ends_ns[s] else 0 for s in self._kernel_streams)
        reached_ns = list(itertools.accumulate(issued, max, initial=0))
        return (max(host_ns, reached_ns[kernels]) for host_ns, kernels in self._moments)
