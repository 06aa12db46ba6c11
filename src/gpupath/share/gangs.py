"""The programs and their gangs, as far as the daemon knows them."""

from dataclasses import dataclass, field

from gpupath.share.messages import Mode, Order, Report, Usage

_UNUSED = Usage()


@dataclass(eq=False)
class Program:
    """One process that uses CUDA."""

    pid: int
    token: int
    report: Report
    orders: list[Order] = field(init=False)  # The one in force, and those on their way.
    is_stopped: bool = False
    refused: int = 0  # The last of its asks that was.
    is_short: bool = False  # It was chosen to run, and has not all of its credit yet.

    def __post_init__(self) -> None:
        report = self.report
        self.orders = [Order(mode=report.mode, credits={u.gpu: u.credit for u in report.gpus})]

    def hear(self, report: Report) -> None:
        self.report = report
        self.orders = [order for order in self.orders if order.epoch >= report.epoch]

    @property
    def order(self) -> Order:
        return self.orders[-1]

    @property
    def has_answered(self) -> bool:
        return len(self.orders) == 1

    def usage(self, gpu: str) -> Usage:
        return next((usage for usage in self.report.gpus if usage.gpu == gpu), _UNUSED)

    def need(self, gpu: str) -> int:
        usage = self.usage(gpu)
        return usage.movable + (usage.asked if self.refused != self.report.asks else 0)

    def claim(self, gpu: str) -> int:
        """The most that it can have on the GPU until it gets another order."""
        return max(self.usage(gpu).resident, *(order.credits.get(gpu, 0) for order in self.orders))

    def least(self, gpu: str) -> int:
        """What it has there at least, unless it has just freed some."""
        return min(self.usage(gpu).resident, *(order.credits.get(gpu, 0) for order in self.orders))

    @property
    def movable(self) -> int:
        return sum(usage.movable for usage in self.report.gpus)

    @property
    def resident(self) -> int:
        return sum(usage.resident for usage in self.report.gpus)

    @property
    def is_drained(self) -> bool:
        """And no order on its way can change that."""
        nudges = self.orders[0].nudges
        is_held = all(order.mode == Mode.HOLD and order.nudges == nudges for order in self.orders)
        return self.report.is_drained and is_held

    @property
    def is_halted(self) -> bool:
        """As its user sees it."""
        return self.is_stopped or self.report.is_woken


@dataclass(eq=False)
class Gang:
    """The process tree that one `share run` began."""

    pid: int
    priority: int = 0
    is_paused: bool = False
    programs: list[Program] = field(default_factory=list)


@dataclass(frozen=True)
class Team:
    """Programs that take their turns together: a gang's running ones, or its stopped ones."""

    gang: Gang
    is_halted: bool

    @property
    def programs(self) -> list[Program]:
        return [program for program in self.gang.programs if program.is_halted == self.is_halted]
