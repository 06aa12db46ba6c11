"""High-throughput mode, for training and prefill."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpupath.comm.moe import payload
from gpupath.comm.moe.payload import Payload, Received
from gpupath.comm.moe.rails import Rails
from gpupath.comm.moe.simulated import SimulatedRails
from gpupath.comm.one_sided.core import Core, Options, is_simulated, resolved


@dataclass(frozen=True)
class RankTokens(Received):
    """Each token that chose any of this rank's experts, once, in the order of the senders."""

    topk_idx: Tensor  # Among this rank's experts, and -1 for another's.
    topk_weights: Tensor  # 0 for another's.
    tokens_per_expert: list[int]


class HighThroughputMoe:
    """A token crosses the network once for each node that wants it. The CPU waits for the counts.

    All ranks of `group` make it together, and then make the same calls, those of the backward pass
    included. Rank r has the r-th run of the experts.
    """

    def __init__(
        self,
        experts: int,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        *,
        timeout_s: float = 600,
        backend: str = "auto",
    ) -> None:
        self._rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        payload.check_experts(experts, ranks)
        self._experts, self._own_experts, self._device = experts, experts // ranks, resolved(device)
        self._core = None
        self._rails: Rails | SimulatedRails
        if is_simulated():
            self._rails = SimulatedRails(group, experts)
            return
        self._core = Core(group, self._device, Options(2, ranks, 0, timeout_s, backend, None))
        self._core.company.agree(experts=experts)
        self._rails = Rails(self._core, experts)

    def dispatch(
        self, x: Payload, topk_idx: Tensor, topk_weights: Tensor, *, fp8: bool = False
    ) -> RankTokens:
        """`x` is [tokens, hidden], or FP8 rows with their scales. An index of -1 chooses nobody."""
        chosen, planes = payload.checked_choices(topk_idx), payload.planes_of(x, fp8=fp8)
        self._check("x", planes[0], (len(chosen), max(planes[0].shape[-1], 1)))
        self._check("topk_idx", chosen, chosen.shape)
        self._check("topk_weights", topk_weights, chosen.shape)
        if len(wrong := ((chosen < -1) | (chosen >= self._experts)).nonzero()):
            token, choice = wrong[0].tolist()
            raise ValueError(
                f"rank {self._rank} routes token {token} to expert {int(chosen[token, choice])}, "
                f"and there are {self._experts}"
            )

        weights = topk_weights.float()
        sent = [plane.detach() for plane in (*planes, weights)]
        route, (rows, *scales, got_weights, got_chosen) = self._rails.dispatch(chosen, sent)
        given = x if isinstance(x, Tensor) else payload.carrier_for(x[0], torch.bfloat16)
        carrier = payload.carrier_for(rows, given.dtype) if scales else rows
        carrier, got_weights = _Dispatched.apply(
            self._rails, route, (carrier, got_weights), given, weights
        )

        local = got_chosen - self._rank * self._own_experts
        is_own = (local >= 0) & (local < self._own_experts)
        local = local.where(is_own, -1)
        counts = torch.bincount(local.flatten() + 1, minlength=self._own_experts + 1)
        return RankTokens(
            rows if scales else carrier,
            scales[0] if scales else None,
            route,
            carrier,
            local,
            got_weights.where(is_own, 0),
            counts[1:].tolist(),
        )

    def combine(self, y: Tensor, handle: Any) -> Tensor:
        """`y` has a row for each that was received, already weighted. A token gets their sum."""
        payload.check_summable(y)
        self._check("y", y, (handle.rows, max(y.shape[-1], 1)))
        combined: Tensor = _Combine.apply(self._rails, handle, y)
        return combined

    def close(self) -> None:
        if self._core:
            self._core.close(is_polite=True)

    def _check(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        payload.check_shape(self._rank, name, tensor, shape, self._device)


class _Dispatched(torch.autograd.Function):
    """Ties what has arrived to what was given."""

    @staticmethod
    def forward(
        ctx: Any, rails: Rails, route: Any, arrived: tuple[Tensor, Tensor], *_: Tensor
    ) -> Any:
        ctx.rails, ctx.route = rails, route
        return arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.rails.combine(ctx.route, gradients)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rails: Rails, route: Any, y: Tensor) -> Tensor:
        ctx.rails, ctx.route = rails, route
        return rails.combine(route, [y])[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *ctx.rails.spread(ctx.route, [gradient])
