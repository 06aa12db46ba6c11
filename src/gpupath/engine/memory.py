"""From the allocator's events to memory by kind."""

import itertools
from dataclasses import dataclass

from gpupath.engine import events as ev
from gpupath.engine.history import History
from gpupath.timeline import MemoryChanges

# A block with several tags is of the first kind here: DDP broadcasts weights, and sums gradients.
_TAG_ORDER = ("weights", "optimizer", "gradients", "communication")


@dataclass(slots=True)
class _Block:
    size_bytes: int
    guess: str
    step_made: int
    step_freed: int | None = None
    tag: str | None = None

    def kind(self, last_step: int) -> str:
        if self.tag:
            return self.tag
        step_freed = last_step if self.step_freed is None else self.step_freed
        outlives_a_step = step_freed - self.step_made > 1
        return "other" if self.guess == "activations" and outlives_a_step else self.guess


@dataclass(frozen=True)
class MemoryHistory:
    changes: MemoryChanges  # After a fatal failure to allocate, they end there.
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    failures: list[ev.OutOfMemory]


def follow_memory(rank: int, history: History, *, ran_out: bool) -> MemoryHistory:
    live: dict[int, _Block] = {}
    held: dict[str, int] = {}
    changes: list[tuple[int, _Block | str, int]] = []
    failures = []
    steps = updating = peak_allocated = peak_reserved = changes_at_failure = 0
    setup = history.setup_remarks or 0
    for index, remark in enumerate(history.remarks):
        # Nearly all are of these three kinds, and `match` is slow.
        if type(remark) is ev.Allocate:
            guess = "optimizer" if updating else "other" if index < setup else "activations"
            made = live[remark.address] = _Block(remark.size_bytes, guess, steps)
            changes.append((index, made, remark.size_bytes))
            continue
        if type(remark) is ev.Free:
            if block := live.pop(remark.address, None):
                block.step_freed = steps
                changes.append((index, block, -block.size_bytes))
            continue
        if type(remark) is ev.Tag:
            if (block := live.get(remark.address)) and block.tag != remark.use:
                block.tag = min(remark.use, block.tag or remark.use, key=_TAG_ORDER.index)
            continue
        match remark:
            case ev.Held(holder, total_bytes):
                changes.append((index, holder, total_bytes - held.get(holder, 0)))
                held[holder] = total_bytes
            case ev.Reserved():
                peak_reserved = max(peak_reserved, remark.total_bytes)
            case ev.PeakAllocated():
                peak_allocated = max(peak_allocated, remark.total_bytes)
            case ev.Updating():
                updating += 1 if remark.begins else -1
            case ev.StepEnd():
                steps += 1
            case ev.OutOfMemory():
                failures.append(remark)
                changes_at_failure = len(changes)
    if ran_out and failures:
        del changes[changes_at_failure:]
    table = MemoryChanges(
        rank,
        history.remark_times_ns()[[index for index, _, _ in changes]],
        [what if isinstance(what, str) else what.kind(steps) for _, what, _ in changes],
        [change for _, _, change in changes],
    )
    # A rank that was killed never gave its last count.
    sizes = (change for _, what, change in changes if isinstance(what, _Block))
    peak_allocated = max(peak_allocated, max(itertools.accumulate(sizes, initial=0)))
    return MemoryHistory(table, peak_allocated, peak_reserved, failures)
