"""The programs that share a GPU, in the terminal."""

import shlex
import textwrap
import time
from collections.abc import Sequence

from rich.console import Console

from gpupath.report.terminal import Listing, print_listing, print_points, printable
from gpupath.share.doctor import Check
from gpupath.share.history import Switch
from gpupath.share.status import App, Status
from gpupath.units import format_bytes, format_seconds

_LONGEST_COMMAND = 30
_LAST_SWITCHES = 5


def _size(size_bytes: int) -> str:
    return format_bytes(size_bytes) if size_bytes else "-"


def _pids(pids: Sequence[int]) -> str:
    return ", ".join(map(str, pids)) or "-"


def _app_row(app: App) -> tuple[str, ...]:
    command = shlex.join(word.rpartition("/")[2] or word for word in app.command)
    sizes = (app.gpu_bytes, app.pinned_bytes, app.pageable_bytes, app.disk_bytes, app.fixed_bytes)
    return (
        str(app.pid),
        textwrap.shorten(command, _LONGEST_COMMAND, placeholder=" ..."),
        app.state,
        str(app.priority),
        str(app.level),
        *map(_size, sizes),
    )


def print_status(status: Status, console: Console) -> None:
    if not status.settings:
        console.print("No daemon runs. `gpupath share run -- COMMAND` starts one.")
        return
    ending = " It stops when its programs end." * status.is_ending
    console.print(
        f"Daemon {status.daemon_pid}: {status.switches} switch{'es' * (status.switches != 1)}. "
        f"The pinned pool holds {format_bytes(status.pool_used_bytes)} of "
        f"{format_bytes(status.pool_bytes)}.{ending}",
        soft_wrap=True,
    )
    header: tuple[str, ...] = ("GPU", "held by", "size", "unmanaged", "to share")
    rows = [
        (
            f"{index}: {gpu.name}",
            _pids(gpu.holder_pids),
            *map(_size, (gpu.total_bytes, gpu.unmanaged_bytes, gpu.budget_bytes)),
        )
        for index, gpu in enumerate(status.gpus)
    ]
    print_listing(Listing("GPUs", header, rows, 2), console)
    if status.apps:
        header = ("pid", "command", "state", "priority", "level")
        header += ("on GPU", "pinned", "pageable", "disk", "fixed")
        print_listing(Listing("Programs", header, list(map(_app_row, status.apps)), 3), console)
    waits = [f"{app.pid} waits: {app.reason}" for app in status.apps if app.reason]
    notes = [f"{app.pid}: {note}" for app in status.apps for note in app.notes]
    print_points("Notes", waits + notes, console)
    if status.history:
        print_history("Last switches", status.history[-_LAST_SWITCHES:], console)


def print_history(title: str, switches: Sequence[Switch], console: Console) -> None:
    def clock(switch: Switch) -> str:
        return time.strftime("%H:%M:%S", time.localtime(switch.began_at))

    rows = [
        (
            clock(switch),
            *map(_pids, (switch.from_pids, switch.to_pids)),
            format_seconds(switch.drain_s),
            "cancelled" if switch.cancelled else format_seconds(switch.total_s - switch.drain_s),
            *map(_size, (switch.bytes_out, switch.bytes_in)),
        )
        for switch in switches
    ]
    header = ("at", "from", "to", "drain", "copy", "out", "in")
    print_listing(Listing(title, header, rows, 3), console)
    last_times = {switch.cancelled: clock(switch) for switch in switches if switch.cancelled}
    print_points("Cancelled", [f"{why} (last at {at})" for why, at in last_times.items()], console)


def print_check(check: Check, console: Console) -> None:
    console.print(
        "ok      " if check.ok else "obstacle", style="green" if check.ok else "red", end=""
    )
    console.print(f"  {check.name}: {printable(check.detail)}", soft_wrap=True)
