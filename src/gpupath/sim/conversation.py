"""What live ranks say to the engine, and what they are answered."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from gpupath.engine import events as ev
from gpupath.engine.cohorts import Ranks, RanksNeededError
from gpupath.engine.timing import Engine

# Without --steps, a script runs until it has made both this many steps and this many events:
# some tens of steps of a large model, or the whole of a small example.
ENOUGH_STEPS = 5
ENOUGH_EVENTS = 400_000
MAX_EVENTS = 5_000_000
# In a larger job a pipeline could multiply the live ranks past what a host holds.
_MOST_GPUS_TO_RUN_UNLIKE = 8
_UNLIKE_NOTICE = (
    "PyTorch's causal context parallelism works a little differently on each rank, and only the "
    "first ran. Another may hold a tenth more activations; name the others with --live."
)


class SourceNeededError(RanksNeededError):
    """A live rank waits for integers or an object from one that is not."""


class MayGoOn(msgspec.Struct, array_like=True, frozen=True, tag="may_go_on"):
    pass


class Unlike(msgspec.Struct, array_like=True, frozen=True, tag="unlike"):
    """These ranks do different work, though their communication does not show it."""

    ranks: Ranks


_decoder = msgspec.json.Decoder(ev.Event | ev.Question | MayGoOn | Unlike)


@dataclass
class Speaker:
    """One live rank's side."""

    rank: int
    send: Callable[[bytes], None]
    events: list[ev.Event] = field(default_factory=list)
    updates: int = 0
    was_stopped: bool = False
    communicators: dict[int, Ranks] = field(default_factory=dict)
    unread: bytearray = field(default_factory=bytearray)

    def answer(self, value: object) -> None:
        self.send(f"{value}\n".encode())


class Conversation:
    """Hearing raises RanksNeededError when the run must start again with more live ranks."""

    def __init__(self, engine: Engine, steps: int | None, *, may_add_sources: bool) -> None:
        self.engine = engine
        self.speakers: dict[int, Speaker] = {}
        self._steps = steps
        self._may_add_sources = may_add_sources

    def add(self, rank: int, send: Callable[[bytes], None]) -> None:
        self.speakers[rank] = Speaker(rank, send)
        self.engine.hosts[rank].answer = self.speakers[rank].answer

    def hear(self, rank: int, data: bytes) -> None:
        speaker = self.speakers[rank]
        inbox = self.engine.hosts[rank].inbox
        speaker.unread += data
        if b"\n" not in data:
            return
        lines, _, speaker.unread = speaker.unread.rpartition(b"\n")
        for message in _decoder.decode_lines(lines):
            if isinstance(message, MayGoOn):
                speaker.was_stopped = self._has_done_enough(speaker)
                speaker.answer("stop" if speaker.was_stopped else "go")
            elif isinstance(message, Unlike):
                self._tell_apart(speaker, message.ranks)
            elif isinstance(message, ev.Fetch) and not self._is_from_live_rank(speaker, message):
                speaker.answer("")
            else:
                inbox.append(message)
                self._keep(speaker, message)
        self.engine.advance()

    def hear_end(self, rank: int) -> None:
        self.engine.hosts[rank].has_ended = True
        self.engine.advance()

    def is_deadlocked(self) -> bool:
        """Whether no rank can ever go on. The engine has always gone as far as it can."""
        running = [host for host in self.engine.hosts.values() if not host.has_ended]
        if not running:
            return bool(self.engine.stuck_transfers())
        return all(host.is_waiting for host in running)

    def _tell_apart(self, speaker: Speaker, ranks: Ranks) -> None:
        if all(rank in self.speakers for rank in ranks):
            return
        if len(self.engine.cohort_of) <= _MOST_GPUS_TO_RUN_UNLIKE:
            raise RanksNeededError(ranks)
        notice = ev.Notice(_UNLIKE_NOTICE)
        self.engine.hosts[speaker.rank].inbox.append(notice)
        self._keep(speaker, notice)

    def _is_from_live_rank(self, speaker: Speaker, fetch: ev.Fetch) -> bool:
        source = speaker.communicators[fetch.communicator][fetch.source]
        if source not in self.speakers and self._may_add_sources:
            self.engine.advance()  # An earlier send may ask for its whole pipeline.
            raise SourceNeededError((source,))
        return source in self.speakers

    def _keep(self, speaker: Speaker, message: ev.Event | ev.Question) -> None:
        if isinstance(message, ev.Question):
            return
        is_offer = isinstance(message, ev.Offer)
        speaker.events.append(msgspec.structs.replace(message, hex="") if is_offer else message)
        if isinstance(message, ev.StepEnd):
            speaker.updates += 1
        elif isinstance(message, ev.Communicator):
            self._introduce(speaker, message)

    def _introduce(self, speaker: Speaker, made: ev.Communicator) -> None:
        """Say how much memory it holds, which other members are live, and whom each follows."""
        speaker.communicators[made.id] = made.ranks
        live = {rank: member for member, rank in enumerate(made.ranks) if rank in self.speakers}
        peers = [member for rank, member in live.items() if rank != speaker.rank]
        followed = (self.engine.cohort_of[rank].rank for rank in made.ranks)
        twins = [live.get(rank, live[speaker.rank]) for rank in followed] if peers else []
        held_bytes = self.engine.collectives.communicator_bytes(made.ranks)
        speaker.answer(" ".join(map(str, [held_bytes, *peers, "/", *twins])))

    def _has_done_enough(self, speaker: Speaker) -> bool:
        steps = speaker.updates - 1
        if self._steps is None and steps >= ENOUGH_STEPS and len(speaker.events) >= ENOUGH_EVENTS:
            # Other ranks may have been let into the next step already.
            begun = [other.updates for other in self.speakers.values() if other is not speaker]
            self._steps = max([steps, *begun])
        return self._steps is not None and steps >= self._steps
