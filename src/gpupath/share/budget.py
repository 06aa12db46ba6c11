"""How much of a GPU there is to share."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpupath.share.gangs import Program


@dataclass
class Budget:
    gpu: str
    total: int
    headroom: int  # Left free for what the driver takes without asking.
    unmanaged: int = 0  # Other programs, contexts, and memory that must not move.

    @property
    def size(self) -> int:
        return max(0, self.limit - self.headroom)

    @property
    def limit(self) -> int:
        """A gang that was promised its memory while there was more may use the headroom."""
        return self.total - self.unmanaged

    def counted(self, need: int) -> int:
        return min(need, self.size) if need <= self.limit else need

    def measure(self, used: int, programs: Sequence[Program], lost: Sequence[Program]) -> None:
        """While memory moves, reports lag behind the driver and give only bounds. The last figure
        stands as long as it lies between them, and no load fails for all its credit."""
        least = used - sum(program.claim(self.gpu) for program in [*programs, *lost])
        most = used - sum(program.least(self.gpu) for program in programs)
        is_doubted = any(program.report.trouble for program in programs)
        self.unmanaged = max(0, least, most if is_doubted else min(self.unmanaged, most))
