"""What happened to a cohort, with times."""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from gpupath.cluster.arrays import Ints
from gpupath.engine import events as ev
from gpupath.timeline import Activity, Operation


@dataclass
class History:
    operations: list[Operation] = field(default_factory=list)
    remarks: list[ev.MemoryRemark | ev.StepEnd] = field(default_factory=list)
    comments: list[ev.Aside | ev.Refused | ev.Notice | ev.StepEnd] = field(default_factory=list)
    # How many remarks came before the first GEMM or the like: those are of setting up.
    setup_remarks: int | None = None
    _kernel_streams: list[int] = field(default_factory=list)
    _moments: list[tuple[int, int]] = field(default_factory=list)

    def note_kernel(self, stream: int) -> None:
        self._kernel_streams.append(stream)

    def note(self, remark: ev.MemoryRemark | ev.StepEnd, host_ns: int) -> None:
        self.remarks.append(remark)
        self._moments.append((host_ns, len(self._kernel_streams)))

    def steps_with_asides(self) -> frozenset[int]:
        step, found = -1, set()
        for remark in self.comments:
            step += isinstance(remark, ev.StepEnd)
            if isinstance(remark, ev.Aside):
                found.add(step)
        return frozenset(found)

    def remark_times_ns(self) -> Ints:
        """When the GPU reached each remark. The host may have made it a whole pass earlier."""
        ends_ns: dict[int, deque[int]] = defaultdict(deque)
        for operation in self.operations:
            if operation.activity is Activity.COMPUTE:
                ends_ns[operation.stream].append(operation.end_ns)
        issued = (ends_ns[s].popleft() if ends_ns[s] else 0 for s in self._kernel_streams)
        reached_ns = np.maximum.accumulate([0, *issued])
        moments = np.fromiter(itertools.chain(*self._moments), np.int64).reshape(-1, 2)
        return np.maximum(moments[:, 0], reached_ns[moments[:, 1]])
