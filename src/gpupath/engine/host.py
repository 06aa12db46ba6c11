"""One cohort's host: it spends time on counted work, queues commands, and waits for the GPU."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from gpupath.cluster import Cluster
from gpupath.engine import events as ev
from gpupath.engine.clock import Agenda, to_ns
from gpupath.engine.cohorts import Cohort
from gpupath.engine.fabric import Call, Fabric, Meeting
from gpupath.engine.gpu import (
    Await,
    Communicate,
    Compute,
    HostCopy,
    Marking,
    Part,
    Signal,
    VirtualGpu,
    Work,
)
from gpupath.engine.history import History
from gpupath.engine.host_costs import HostCosts
from gpupath.engine.profile import Profile, kernel_costs
from gpupath.engine.sends import Sends
from gpupath.engine.watch import Watch
from gpupath.timeline import HOST_STREAM, Activity, Operation

# Assumed.
LAUNCH_LATENCY_NS = 3_000  # From the end of a launch to its start on an idle GPU.
WAKE_UP_NS = 3_000  # From the GPU's finishing to the return of a call that waits for it.
QUEUE_DEPTH = 1024  # The host blocks when it is this far ahead of the GPU.

_COPY_LATENCY_S = 2e-6
_PAGEABLE_BYTES_PER_S = 12e9  # One core's copy through the driver's staging buffer.
_HOST_MEMORY_BYTES_PER_S = 200e9  # Assumed, for two sockets. A host's ranks share it.
_RANK_MEMORY_BYTES_PER_S = 80e9  # The most that one process gets.
_LEAST_SLEEP_NS = 50_000  # Shorter waits are reads of the clock, which count as host work.


class Host:
    """Works through `inbox`. Questions and waits are answered through `answer`."""

    def __init__(
        self,
        cohort: Cohort,
        cohort_of: list[Cohort],
        cluster: Cluster,
        agenda: Agenda,
        fabric: Fabric,
        profiles: Sequence[Profile],
        *,
        slowness: float,
    ) -> None:
        self.cohort = cohort
        self.history = History()
        self.inbox: deque[ev.Event | ev.Question] = deque()
        self.answer: Callable[[int | str], None] = lambda _: None
        self.clock_ns = 0
        self.has_ended = False
        gpu = cluster.gpu_of(cohort.rank)
        log = self.history.operations.append
        self.gpu = VirtualGpu(cohort.rank, gpu.sms, agenda, fabric, self._check_wait, log, slowness)
        self._cohort_of = cohort_of
        self._cluster = cluster
        self._agenda = agenda
        self._fabric = fabric
        self._costs = kernel_costs(profiles, gpu, cluster.world_size)
        self._host_costs = HostCosts(cluster.kind_of(cohort.rank).spec.cpu_speed / slowness)
        self._link_bytes_per_s = cluster.host_link_bytes_per_s(cohort.rank)
        neighbours = int((cluster.ranks.host == cluster.host_of(cohort.rank)).sum())
        self._memory_bytes_per_s = min(
            _HOST_MEMORY_BYTES_PER_S / neighbours, _RANK_MEMORY_BYTES_PER_S
        )
        self._operators: list[tuple[Compute, Compute]] = []  # As first run, and as recomputed.
        self._communicators: dict[int, Meeting] = {}
        self._turns: dict[Meeting, Iterator[int]] = defaultdict(itertools.count)
        comment = self.history.comments.append
        self._sends = Sends(cohort, cohort_of, fabric, lambda text: comment(ev.Notice(text)))
        self._peer_pairs = functools.cache(cohort.peer_pairs)
        self._own_markers = itertools.count(-1, -1)
        self._step_markers: list[int] = []
        self._last_work: Work | None = None
        self._watch = Watch()
        self._wait: tuple[Callable[[], bool], Callable[[], None]] | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            ev.HostWork: self._spend,
            **dict.fromkeys((ev.Operator, ev.Group, ev.Communicator), self._define),
            **dict.fromkeys(get_args(ev.Command), self._issue),
            **dict.fromkeys(get_args(ev.Sync), self._synchronize),
            **dict.fromkeys((ev.Aside, ev.Refused, ev.Notice), comment),
            ev.CpuWork: self._compute_on_cpu,
            ev.Offer: self._offer,
            ev.Fetch: self._fetch,
            ev.Query: self._query,
            ev.Clock: lambda _: self.answer(self.clock_ns),
            ev.Hosts: self._count_hosts,
            ev.LastTransfer: self._describe_transfer,
            ev.Ending: self._end,
        }

    @property
    def is_waiting(self) -> bool:
        return self._wait is not None

    @property
    def step_ends_ns(self) -> list[int]:
        reached = self.gpu.marker_ns
        return [reached[marker] for marker in self._step_markers if marker in reached]

    def work(self) -> None:
        """Go on until the inbox is empty or something must be waited for."""
        inbox, handlers, note = self.inbox, self._handlers, self.history.note
        while inbox and not self._wait:
            event: Any = inbox.popleft()
            if handle := handlers.get(type(event)):
                handle(event)
            else:  # Half of all events tell of memory.
                note(event, self.clock_ns)

    def _spend(self, work: ev.HostWork) -> None:
        self.clock_ns += self._host_costs.time_ns(work)
        if work.waited_ns >= _LEAST_SLEEP_NS:
            span = (self.cohort.rank, HOST_STREAM, self.clock_ns - work.waited_ns, self.clock_ns)
            self.history.operations.append(Operation(*span, Activity.IDLE, "sleep"))

    def _compute_on_cpu(self, work: ev.CpuWork) -> None:
        self.clock_ns += to_ns(work.size_bytes / self._memory_bytes_per_s)

    def _define(self, event: ev.Operator | ev.Group | ev.Communicator) -> None:
        match event:
            case ev.Operator(op):
                cost = self._costs.price(op)
                self._operators.append((Compute(op.name, cost), Compute(op.name, cost, True)))
                if cost.flops and self.history.setup_remarks is None:
                    self.history.setup_remarks = len(self.history.remarks)
            case ev.Group(ranks) if self.cohort.rank in ranks:
                self._sends.groups.append(ranks)
            case ev.Group(ranks):
                if self._cohort_of[ranks[0]] is self.cohort and not self._fabric.live_among(ranks):
                    self.cohort.add_silent_group(ranks)
            case ev.Communicator(number, ranks):
                self._communicators[number] = self._fabric.join(self.cohort.rank, ranks)

    def _issue(self, command: ev.Command) -> None:
        work = self._last_work = self._work_for(command)
        self._enqueue(command.stream, work)
        if isinstance(work, Compute):
            self.history.note_kernel(command.stream)
        if self.gpu.launched >= QUEUE_DEPTH:
            self._wait_until(lambda: self.gpu.launched < QUEUE_DEPTH, self._catch_up)

    def _enqueue(self, stream: int, work: Work) -> None:
        latency_ns = 0 if isinstance(work, Marking) else LAUNCH_LATENCY_NS
        self.gpu.enqueue(stream, max(self.clock_ns + latency_ns, self._agenda.now_ns), work)

    def _work_for(self, command: ev.Command) -> Work:
        match command:
            case ev.Kernel():
                return self._operators[command.operator][command.recomputed]
            case ev.Record():
                return Signal(command.marker)
            case ev.Wait():
                return Await(command.marker)
            case ev.Memset():
                return Compute("memset", self._costs.memset(command.size_bytes))
            case ev.Copy(direction="on_device"):
                return Compute("copy on device", self._costs.device_copy(command.size_bytes))
            case ev.Copy():
                rate = self._link_bytes_per_s
                rate = min(rate, _PAGEABLE_BYTES_PER_S) if command.pageable else rate
                seconds = _COPY_LATENCY_S + command.size_bytes / rate
                return HostCopy(command.direction, command.size_bytes, seconds)
            case ev.Collective():
                meeting = self._communicators[command.communicator]
                call = Call.of(command)
                siblings = self.cohort.siblings_of(meeting.group)
                turn = next(self._turns[meeting])
                return Communicate((Part(meeting, call, siblings, command.calls, turn),))
            case ev.Exchange():
                meeting = self._communicators[command.communicator]
                return Communicate(self._sends.parts_of(meeting, command))
            case ev.PeerCopy():
                pairs = self._peer_pairs(command.ranks, command.member, command.pulls)
                own = Meeting(pairs[0], (self.cohort.rank,))  # The peer takes no part.
                part = Part(own, Call("send_recv", command.size_bytes), pairs[1:])
                return Communicate((part,), uses_sms=False)
            case ev.StepEnd():
                self.history.note(command, self.clock_ns)
                self.history.comments.append(command)
                self._step_markers.append(next(self._own_markers))
                return Signal(self._step_markers[-1], ends_step=True)

    def _synchronize(self, sync: ev.Sync) -> None:
        def wake() -> None:
            self.clock_ns = max(self.clock_ns, self._agenda.now_ns + WAKE_UP_NS)
            self.answer(0)

        if isinstance(sync, ev.SyncDevice):
            # Its own marker keeps the wait from ending in the GPU's past.
            self._enqueue(HOST_STREAM, Signal(next(self._own_markers)))
            self._wait_until(lambda: not self.gpu.queued, wake)
            return
        marker = next(self._own_markers)
        if isinstance(sync, ev.SyncEvent):
            self._enqueue(HOST_STREAM, Await(sync.marker))
        self._enqueue(
            sync.stream if isinstance(sync, ev.SyncStream) else HOST_STREAM, Signal(marker)
        )
        self._wait_until(lambda: marker in self.gpu.marker_ns, wake)

    def _query(self, query: ev.Query) -> None:
        def answer() -> None:
            completed_ns = self.gpu.marker_ns.get(query.marker, -1)
            self.answer(completed_ns if completed_ns <= self.clock_ns else -1)

        # All that happens up to the host's present must have happened.
        self._agenda.at(self.clock_ns + 1, self._check_wait)
        self._wait_until(lambda: self._agenda.now_ns > self.clock_ns, answer)

    def _count_hosts(self, question: ev.Hosts) -> None:
        group = self._communicators[question.communicator].group
        self.answer(len(set(map(self._cluster.host_of, group))))

    def _describe_transfer(self, _: ev.LastTransfer) -> None:
        kernel = self._last_work
        assert isinstance(kernel, Communicate)
        self.answer(self._watch.add(kernel, self.gpu.alone(kernel.parts[0]), self.clock_ns))

    def _end(self, _: ev.Ending) -> None:
        self.has_ended = True
        self._wait_until(
            lambda: self._watch.has_all_ended, lambda: self.answer(self._watch.ended())
        )
        self._check_wait()

    def _route(self, payload: ev.Offer | ev.Fetch) -> Meeting:
        communicator = self._communicators[payload.communicator]
        ends = (communicator.group[payload.source], communicator.group[payload.destination])
        return self._fabric.between(communicator, *ends)

    def _offer(self, offer: ev.Offer) -> None:
        route = self._route(offer)

        def deliver() -> None:
            route.payloads[offer.number] = offer.hex
            route.notify_receiver()

        self._agenda.at(self.clock_ns, deliver)

    def _fetch(self, fetch: ev.Fetch) -> None:
        """The process cannot go on without the values, so its clock waits for their sender's."""
        route = self._route(fetch)

        def answer() -> None:
            self._catch_up()
            self.answer(route.payloads.pop(fetch.number))

        route.notify_receiver = self._check_wait
        self._wait_until(lambda: fetch.number in route.payloads, answer)
        self._check_wait()

    def _catch_up(self) -> None:
        self.clock_ns = max(self.clock_ns, self._agenda.now_ns)

    def _wait_until(self, condition: Callable[[], bool], then: Callable[[], None]) -> None:
        self._wait = (condition, then)

    def _check_wait(self) -> None:
        if self._wait and self._wait[0]():
            then = self._wait[1]
            self._wait = None
            then()
            self._agenda.pause()  # This host may issue work from now on.
