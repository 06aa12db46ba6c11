"""What to run, from a script, a module or a pasted torchrun line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpupath.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
# All of torchrun's other flags take a value.
_SWITCHES = ("standalone", "m", "module", "no-python", "run-path", "use-env", "virtual-local-rank")
_USAGE = "give a script, -m MODULE or a torchrun line, after gpupath's own flags"


@dataclass(frozen=True)
class Command:
    target: str
    arguments: tuple[str, ...]
    is_module: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    python: str | None = None  # If the line names one by its path.
    nodes: int | None = None
    gpus_per_node: int | None = None

    @property
    def python_arguments(self) -> tuple[str, ...]:
        return (*(["-m"] if self.is_module else []), self.target, *self.arguments)


def parse_command(words: Sequence[str]) -> Command:
    rest = list(words)
    environment = {}
    while rest and (assignment := _ASSIGNMENT.fullmatch(rest[0])):
        environment[assignment[1]] = assignment[2]
        del rest[0]
    python = None
    if rest and _PYTHON.fullmatch(Path(rest[0]).name):
        python = rest[0] if "/" in rest[0] else None
        del rest[: 2 if rest[1:2] == ["-u"] else 1]

    if rest and Path(rest[0]).name == "torchrun":
        command = _parse_torchrun(rest[1:])
    elif len(rest) > 1 and rest[0] == "-m" and rest[1] in _TORCHRUN_MODULES:
        command = _parse_torchrun(rest[2:])
    elif rest[:1] == ["-m"]:
        command = _parse_target(rest[1:], is_module=True)
    else:
        command = _parse_target(rest, is_module=False)
    return replace(command, environment=environment, python=python)


def _parse_target(words: list[str], *, is_module: bool) -> Command:
    if not words:
        raise InputError(f"nothing to run; {_USAGE}")
    target, *arguments = words
    if target.startswith("-"):
        raise InputError(f"no such option: {target}; see `gpupath sim --help`")
    if not is_module and not (Path(target).is_file() or Path(target, "__main__.py").is_file()):
        raise InputError(f"there is no script {target} in {Path.cwd()}; {_USAGE}")
    if not is_module and Path(target).suffix in (".sh", ".sbatch", ".slurm"):
        raise InputError(f"{target} is a shell script; give the torchrun line that it holds")
    return Command(target, tuple(arguments), is_module)


def _parse_torchrun(words: list[str]) -> Command:
    flags: dict[str, str] = {}
    while words and words[0].startswith("-"):
        name, has_value, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        if name and not has_value and name not in _SWITCHES:
            if not words:
                raise InputError(f"torchrun's --{name} needs a value")
            value = words.pop(0)
        # torchrun takes any unambiguous start of a flag, and people type --nproc.
        flags["nproc-per-node" if name.startswith("np") else name] = value
    if "no-python" in flags:
        raise InputError("torchrun's --no-python is not supported; name the Python script itself")
    command = _parse_target(words, is_module="m" in flags or "module" in flags)
    per_node = flags.get("nproc-per-node", "gpu")
    return replace(
        command,
        nodes=_count("nnodes", flags["nnodes"].rpartition(":")[2]) if "nnodes" in flags else None,
        gpus_per_node=None if per_node in ("gpu", "auto") else _count("nproc-per-node", per_node),
    )


def _count(flag: str, text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"torchrun's --{flag} is {text!r}; give a whole number above 0")
    return int(text)
