"""A run's rows as tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from gpupath.collectives import Transfer
from gpupath.timeline.rows import MemoryChange, Operation, Track

_OPERATION_COLUMNS = dict.fromkeys(Operation._fields, pl.Int64()) | {
    **dict.fromkeys(("activity", "name", "category", "basis"), pl.String()),
    "flops": pl.Float64(),
}
_MEMORY_COLUMNS = dict.fromkeys(MemoryChange._fields, pl.Int64()) | {"kind": pl.String()}


@dataclass(frozen=True, eq=False)
class Timeline:
    tracks: tuple[Track, ...]
    operations: pl.DataFrame  # Its `transfer` is an index into `transfers`.
    memory: pl.DataFrame
    transfers: tuple[Transfer, ...]

    @classmethod
    def from_rows(
        cls,
        tracks: Sequence[Track],
        operations: Sequence[Operation],
        memory: Sequence[MemoryChange],
    ) -> "Timeline":
        transfers: dict[Transfer, int] = {}
        rows = [
            (*row[:-1], row.transfer and transfers.setdefault(row.transfer, len(transfers)))
            for row in operations
        ]
        return cls(
            tuple(tracks),
            pl.DataFrame(rows, _OPERATION_COLUMNS, orient="row").sort(
                "track", "start_ns", "stream", maintain_order=True
            ),
            pl.DataFrame([tuple(row) for row in memory], _MEMORY_COLUMNS, orient="row"),
            tuple(transfers),
        )
