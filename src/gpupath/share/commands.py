"""What the commands do inside the daemon."""

from gpupath.share.director import Director
from gpupath.share.gangs import Gang
from gpupath.share.messages import Adjust, Launch, Request, Stop
from gpupath.share.settings import Settings
from gpupath.units import format_bytes

_SIZES = {"emulate", "link_rate", "pinned", "pageable", "disk", "headroom"}


class Refusal(Exception):
    """The message is for the user."""


def obey(request: Request, pid: int, director: Director, settings: Settings) -> None:
    """`pid` is the command's."""
    if isinstance(request, Launch):
        _launch(request, pid, director, settings)
    elif isinstance(request, Adjust):
        _adjust(request, director)
    elif isinstance(request, Stop):
        director.is_ending = True


def _launch(launch: Launch, pid: int, director: Director, settings: Settings) -> None:
    if launch.settings != settings and not director.gangs and director.knows_all:
        director.is_ending = True  # The command starts another, with its own settings.
        return
    for name in ["emulate", *launch.given]:
        own, wished = getattr(settings, name), getattr(launch.settings, name)
        if own != wished:
            raise Refusal(
                f"the daemon runs {_with(name, own)}, and cannot run {_with(name, wished)} while "
                "it has programs; give the same, or let them end"
            )
    director.is_ending = False
    director.gangs[launch.gang] = Gang(pid, launch.priority)


def _with(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    if value is None:
        return f"without {flag}"
    return (
        f"with {flag} {format_bytes(value) if isinstance(value, int) and name in _SIZES else value}"
    )


def _adjust(adjust: Adjust, director: Director) -> None:
    for gang in director.gangs.values():
        if adjust.pid in (gang.pid, *(program.pid for program in gang.programs)):
            if adjust.priority is not None:
                gang.priority = adjust.priority
            if adjust.is_paused is not None:
                gang.is_paused = adjust.is_paused
            return
    raise Refusal(f"no program has the pid {adjust.pid}; `gpupath share status` lists them")
