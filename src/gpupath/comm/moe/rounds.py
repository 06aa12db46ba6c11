"""How rows travel in low-latency mode: the host's side of native/onesided/low_latency.h."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpupath.comm.moe.payload import GROUP
from gpupath.comm.one_sided.core import Core
from gpupath.comm.one_sided.runners import words
from gpupath.comm.one_sided.windows import NUMBERS, Window

_HEAD_BYTES, _CHOICE_BYTES, _COUNT_BYTES = 16, 8, 4


@dataclass(frozen=True)
class Sizes:
    ranks: int
    experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: torch.dtype
    fp8: bool

    @property
    def expert_rows(self) -> tuple[int, int]:
        """This rank's experts, and the room that each has."""
        return self.experts // self.ranks, self.ranks * self.max_tokens

    @property
    def result_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    @property
    def token_bytes(self) -> tuple[int, int]:
        """Of the row, and of its scales."""
        return (self.hidden, self.hidden // GROUP * 4) if self.fp8 else (self.result_bytes, 0)

    @property
    def token_slot_bytes(self) -> int:
        return _whole(sum(self.token_bytes) + self.top_k * _CHOICE_BYTES)

    @property
    def box_bytes(self) -> int:
        results = min(self.top_k, self.expert_rows[0]) * _whole(self.result_bytes)
        return _HEAD_BYTES + self.max_tokens * max(self.token_slot_bytes, results)

    @property
    def window_bytes(self) -> int:
        return 4 * self.ranks * self.box_bytes


class Route(NamedTuple):
    tokens: int
    places: Tensor  # Of each choice's result, and then of its token.
    origins: Tensor  # For each of the experts' rows, where its result goes.
    counts: (
        Tensor  # Tokens sent, results awaited and results owed, by rank. Then each expert's rows.
    )


def _whole(size_bytes: int) -> int:
    return size_bytes + -size_bytes % 16


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Rounds:
    """Each call sends. What it receives is whole after `finish`."""

    def __init__(self, core: Core, sizes: Sizes, *, masks_failures: bool) -> None:
        self._core, self._sizes = core, sizes
        self._window = Window(
            core, [], torch.empty(sizes.window_bytes, dtype=torch.uint8, device="meta")
        )
        self._state = torch.zeros(2, dtype=torch.int64, device=core.device)
        self.masked = torch.zeros(core.size, dtype=torch.int32, device=core.device)
        self._common = self._window.handle + words(
            *(self._state.data_ptr(), self.masked.data_ptr(), masks_failures, sizes.box_bytes),
            *(sizes.experts, sizes.top_k, sizes.expert_rows[1]),
        )
        self._unfinished: tuple[bytes, str, object] | None = None

    def dispatch(self, chosen: Tensor, sent: list[Tensor], made: list[Tensor]) -> Route:
        sizes = self._sizes
        places = chosen.new_empty(2, *chosen.shape)
        origins = chosen.new_full(sizes.expert_rows, -1)
        counts = chosen.new_zeros(3 * sizes.ranks + sizes.expert_rows[0], dtype=torch.int32)
        route = Route(len(chosen), places, origins, counts)
        sent_scales, made_scales = (sent[1], made[1]) if sizes.fp8 else (None, None)
        record = words(
            *(sizes.token_slot_bytes, *sizes.token_bytes, 0),
            *(chosen.numel(), sent[0].data_ptr(), _address(sent_scales)),
            *(places.data_ptr() + chosen.nbytes, self._counts(route, 0)),
            *(0, 0, made[0].data_ptr(), _address(made_scales), origins.data_ptr(), 0, 0),
            # It must not be null, as that of no tokens is.
            *(chosen.data_ptr() or counts.data_ptr(), places.data_ptr()),
            *(self._counts(route, 1), self._counts(route, 2), self._counts(route, 3)),
        )
        self._send(record, "deal_tokens", (route, made))
        return route

    def combine(
        self, route: Route, y: Tensor, made: Tensor, weights: Tensor | None, terms: Tensor | None
    ) -> None:
        """From the experts' rows to the tokens. `terms` gets each choice's own result."""
        sent = (
            route.origins.numel(),
            y.data_ptr(),
            0,
            route.origins.data_ptr(),
            self._counts(route, 2),
        )
        sums = route.tokens, self._sizes.top_k, made.data_ptr(), 0, route.places.data_ptr()
        self._send_results(
            (*sent, *sums, _address(weights), _address(terms)), (route, made, weights, terms)
        )

    def spread(self, route: Route, rows: Tensor, made: Tensor) -> None:
        """The other way, from a row for each choice."""
        choices = route.tokens * self._sizes.top_k
        sent = choices, rows.data_ptr(), 0, route.places.data_ptr(), self._counts(route, 1)
        copies = route.origins.numel(), 1, made.data_ptr(), 0, route.origins.data_ptr()
        self._send_results((*sent, *copies, 0, 0), (route, made))

    def finish(self) -> None:
        if self._unfinished:
            (record, kernel, _), self._unfinished = self._unfinished, None
            self._core.run(record, "await_boxes", kernel)

    def _counts(self, route: Route, part: int) -> int:
        return route.counts.data_ptr() + part * self._sizes.ranks * _COUNT_BYTES

    def _send_results(self, fields: tuple[int, ...], kept: object) -> None:
        row_bytes, number = self._sizes.result_bytes, NUMBERS[self._sizes.dtype]
        record = words(_whole(row_bytes), row_bytes, 0, number, *fields, 0, 0, 0, 0, 0)
        self._send(record, "sum_results", kept)

    def _send(self, record: bytes, kernel: str, kept: object) -> None:
        """`kept` holds the tensors that the receiving kernel will touch."""
        self.finish()
        if self._core.device.type == "cuda":
            self._core.raise_fault()  # Of an earlier round.
        record = self._common + record
        self._core.run(record, "begin_round", "fill_boxes", "send_boxes")
        self._unfinished = record, kernel, kept
