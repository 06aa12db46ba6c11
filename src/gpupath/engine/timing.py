"""The timing engine, for live ranks and recordings alike.

It is conservative: the GPUs go no further than the clock of the earliest host that may still
issue work, so nothing is ever rolled back, and the answer does not depend on when events arrive.
"""

import math
from collections.abc import Sequence

from gpupath.cluster import Cluster
from gpupath.collectives import NcclSettings
from gpupath.engine.clock import Agenda
from gpupath.engine.cohorts import form_cohorts
from gpupath.engine.fabric import Fabric, Meeting
from gpupath.engine.host import Host
from gpupath.engine.profile import Profile, collectives_on
from gpupath.units import format_bytes, format_ranks


class Engine:
    """Put events in the inboxes of `hosts`, then call `advance`."""

    def __init__(
        self,
        cluster: Cluster,
        settings: NcclSettings,
        live_ranks: Sequence[int],
        profiles: Sequence[Profile] = (),
    ) -> None:
        self.cluster = cluster
        self.collectives = collectives_on(profiles, cluster, settings)
        self._agenda = Agenda()
        self._fabric = Fabric(self._agenda, self.collectives, tuple(live_ranks))
        self.cohort_of = cohort_of = form_cohorts(cluster, live_ranks)
        self.hosts = {
            rank: Host(cohort_of[rank], cohort_of, cluster, self._agenda, self._fabric, profiles)
            for rank in sorted(live_ranks)
        }

    def finish(self) -> None:
        """Run to the end, as no more events will come."""
        for host in self.hosts.values():
            host.has_ended = True
        self.advance()

    def advance(self) -> None:
        """Go as far as the events so far allow."""
        hosts = list(self.hosts.values())
        while True:
            horizon_ns = math.inf
            for host in hosts:
                if not host.is_waiting:
                    host.work()
                if not (host.is_waiting or host.has_ended):
                    horizon_ns = min(horizon_ns, host.clock_ns)
            if not self._agenda.run_before(horizon_ns):
                return

    def stuck_transfers(self) -> list[str]:
        """A line for each transfer that some ranks have reached and that has not run."""
        return [_describe(meeting) for meeting in self._fabric.unfinished() if not meeting.is_busy]


def _describe(meeting: Meeting) -> str:
    ranks_in: dict[str, list[int]] = {}
    for arrival in meeting.firsts():
        call = f"{arrival.call.op} of {format_bytes(arrival.call.size_bytes)}"
        ranks_in.setdefault(call, []).append(arrival.rank)
    parts = [f"{call} waits on {format_ranks(ranks)}" for call, ranks in ranks_in.items()]
    if absent := [rank for rank in meeting.live_ranks if not meeting.arrivals[rank]]:
        parts.append(f"{format_ranks(absent)} never joined")
    return f"in the group of {format_ranks(meeting.group)}: {'; '.join(parts)}"
