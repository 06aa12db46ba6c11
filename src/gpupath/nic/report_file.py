"""A search's result. Its file also resumes the search, and serves as a baseline or for a rerun."""

import json
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from gpupath.errors import InputError
from gpupath.nic.judge import Trial
from gpupath.nic.space import Region
from gpupath.nic.workload import Nic
from gpupath.units import MIB, format_bytes

VERSION = 1
_MOST_BYTES = 256 * MIB

Record = TypeVar("Record")
RerunVerdict = Literal["shows", "gone", "skipped"]


class Anomaly(Struct, frozen=True):
    symptom: str
    conditions: Region | None  # None if the search ended before they were known.
    witness: Trial  # The plainest traffic that shows it.
    trial: int  # At which it was first seen.
    reproduce: str
    advice: str
    published: list[int]  # Those of the paper's whose conditions the witness meets.


class Rerun(Struct, frozen=True):
    name: str
    verdict: RerunVerdict
    trial: Trial


class SearchResult(Struct, frozen=True, kw_only=True):
    format_version: int = VERSION
    nic: Nic
    trials: int
    skipped: int
    was_interrupted: bool
    anomalies: list[Anomaly]
    reruns: list[Rerun]
    notes: list[str]
    measurements: list[Trial]


class _Header(Struct):
    format_version: int


def load(path: Path, kind: type[Record], maker: str) -> Record:
    """What `maker`, such as "nic check", wrote with --json."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise InputError(f"{path} is over {format_bytes(_MOST_BYTES)}; give a smaller file")
        text = content.decode(json.detect_encoding(content))
        if (version := msgspec.json.decode(text, type=_Header).format_version) > VERSION:
            raise InputError(f"{path} has version {version}; upgrade gpupath")
        return msgspec.json.decode(text, type=kind)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not what `gpupath {maker} --json` writes: {error}") from error


def load_search(path: Path) -> SearchResult:
    result = load(path, SearchResult, "nic search")
    for trial in [*result.measurements, *(anomaly.witness for anomaly in result.anomalies)]:
        try:
            trial.point.flows()
        except (ValueError, KeyError) as error:
            raise InputError(f"{path} has traffic that cannot be run: {error}") from error
    return result
