"""Slurm's host lists, such as `gpu[01-04,07],login1`. Their order and zero padding are kept."""

import itertools
import math
import re
from collections.abc import Iterable

from gpupath.errors import InputError

MAX_NAMES = 131_072
MAX_NAME_LENGTH = 253  # As in DNS.

_PLAIN = r"[^\s,\[\]\x00-\x1f\x7f-\x9f]"
_ITEM = re.compile(rf"(?:{_PLAIN}++|\[[^\[\]]*+\])++")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


def expand_hosts(text: str) -> list[str]:
    """The names in a host list, in order and with any repeats. Commas or spaces part its items.

    Raises InputError for a malformed list, and for one of over MAX_NAMES before expanding it.
    """
    if stray := re.search(r"[^\s,]", _ITEM.sub("", text)):
        raise _refuse(text, f"has a stray {stray[0]!r}; write it like n[01-04,07]")
    names: list[str] = []
    for item in _ITEM.findall(text):
        pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        brackets = [[_range(part, text) for part in body.split(",")] for body in pieces[1::2]]
        length = sum(map(len, pieces[::2])) + sum(
            max(max(width, len(str(numbers[-1]))) for numbers, width in each) for each in brackets
        )
        if length > MAX_NAME_LENGTH:
            raise _refuse(text, f"has a name of over {MAX_NAME_LENGTH} characters; shorten it")
        count = math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets)
        if len(names) + count > MAX_NAMES:
            raise _refuse(text, f"holds over {MAX_NAMES:,} names; narrow its ranges")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in each for number in numbers]
            for each in brackets
        ]
        names += map("".join, itertools.product(*choices))
    return names


def fold_hosts(names: Iterable[str]) -> str:
    """A short host list that expands to these names, in this order."""
    items = []
    for around, alike in itertools.groupby(names, _around_last_number):
        run = list(alike)
        if around is None or len(run) == 1:
            items += run
            continue
        before, after = around
        spans: list[list[str]] = []
        for name in run:
            digits = name[len(before) : len(name) - len(after)]
            if spans and digits == f"{int(spans[-1][1]) + 1:0{len(spans[-1][0])}}":
                spans[-1][1] = digits
            else:
                spans.append([digits, digits])
        body = ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
        items.append(f"{before}[{body}]{after}")
    return ",".join(items)


def plain_name(text: str) -> str:
    """`text` as a name that a host list can hold."""
    return "_".join(re.findall(f"{_PLAIN}+", text))[:MAX_NAME_LENGTH] or "_"


def natural_order(name: str) -> list[str]:
    """A sort key that puts n2 before n10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]


class HostIndex:
    """Finds a host as another tool spells it: in any letter case, with or without its domain."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, int] = {}
        self._by_label: dict[str, list[tuple[str, int]]] = {}
        for number, name in enumerate(names):
            self._exact[name] = number
            self._by_label.setdefault(_first_label(name), []).append((name.lower(), number))

    def find(self, name: str) -> int | None:
        """Its place among the names; None if no name fits, or several do."""
        if name in self._exact:
            return self._exact[name]
        wanted = name.lower()
        near = self._by_label.get(_first_label(name), [])
        fits = [number for known, number in near if known == wanted] or [
            number
            for known, number in near
            if known.startswith(f"{wanted}.") or wanted.startswith(f"{known}.")
        ]
        return fits[0] if len(fits) == 1 else None


def _first_label(name: str) -> str:
    label = name.lower().partition(".")[0]
    return name.lower() if label.isdigit() else label  # An address has no short form.


def _around_last_number(name: str) -> tuple[str, str] | None:
    match = _LAST_NUMBER.fullmatch(name)
    return (match[1], match[3]) if match else None


def _range(part: str, text: str) -> tuple[range, int]:
    """The numbers, and the width to which they are padded."""
    match = _RANGE.fullmatch(part)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not match or not numbers:
        raise _refuse(text, f"has the range {part[:40]!r}; give rising numbers, such as 01-04")
    return numbers, len(match[1])


def _refuse(text: str, problem: str) -> InputError:
    shown = text if len(text) <= 60 else text[:57] + "..."
    return InputError(f"the host list {shown!r} {problem}")
