"""Low-latency mode, for decoding."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpupath.comm import _native
from gpupath.comm.moe import payload
from gpupath.comm.moe.payload import Payload, Received, aligned
from gpupath.comm.moe.rounds import Rounds, Route, Sizes
from gpupath.comm.moe.simulated import SimulatedRounds
from gpupath.comm.one_sided.core import Core, Options, is_simulated, resolved
from gpupath.comm.one_sided.windows import NUMBERS


@dataclass(frozen=True)
class ExpertTokens(Received):
    """`x` is [this rank's experts, ranks * max_tokens, hidden], with each expert's tokens first.
    The other rows are zeros while gradients are enabled, and else undefined."""

    counts: Tensor  # Of each expert, in int32.


class LowLatencyMoe:
    """Buffers are fixed and the CPU waits for nothing, so a CUDA graph can capture its calls.

    All ranks of `group` make it together, and then make the same calls, those of the backward pass
    included. Rank r has the r-th run of the experts. With `mask_failures`, a rank that dies or
    falls silent is left out from then on, and its experts give zeros.
    """

    def __init__(
        self,
        experts: int,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
        *,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        fp8: bool = False,
        mask_failures: bool = False,
        timeout_s: float = 600,
        backend: str = "auto",
    ) -> None:
        self._rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        payload.check_experts(experts, ranks)
        if min(hidden, top_k, max_tokens) < 1 or top_k > _native.MOST_CHOICES:
            raise ValueError(f"give sizes of 1 or more, and a top_k up to {_native.MOST_CHOICES}")
        if dtype not in NUMBERS or (fp8 and hidden % payload.GROUP):
            raise ValueError(
                f"give bfloat16, float16 or float32, and for FP8 a hidden size that "
                f"{payload.GROUP} divides"
            )
        self._sizes = sizes = Sizes(ranks, experts, hidden, top_k, max_tokens, dtype, fp8)
        self._device, self._core = resolved(device), None
        self._rounds: Rounds | SimulatedRounds
        if is_simulated():
            self._rounds = SimulatedRounds(group, sizes, self._device)
            return
        self._core = Core(group, self._device, Options(4, ranks, 0, timeout_s, backend, None))
        self._core.company.agree(**asdict(sizes) | {"dtype": str(dtype)})
        self._rounds = Rounds(self._core, sizes, masks_failures=mask_failures)

    def dispatch(self, x: Payload, topk_idx: Tensor, *, defer: bool = False) -> ExpertTokens:
        """`x` is [tokens, hidden], or FP8 rows with their scales. An index of -1 chooses nobody.
        With `defer` it only sends, and the result is whole after `receive`."""
        sizes, chosen = self._sizes, payload.checked_choices(topk_idx)
        if len(chosen) > sizes.max_tokens:
            raise ValueError(
                f"rank {self._rank} gives {len(chosen)} tokens, and the buffer holds "
                f"{sizes.max_tokens}"
            )
        sent = [aligned(plane) for plane in payload.planes_of(x, fp8=sizes.fp8)]
        self._check("topk_idx", chosen, (len(chosen), sizes.top_k))
        self._check(
            "x", sent[0], (len(chosen), sizes.hidden), payload.FP8 if sizes.fp8 else sizes.dtype
        )

        new = Tensor.new_zeros if torch.is_grad_enabled() else Tensor.new_empty
        made = [new(plane, (*sizes.expert_rows, plane.shape[1])) for plane in sent]
        route = self._rounds.dispatch(chosen, sent, made)
        if not defer:
            self.receive()
        carrier = payload.carrier_for(made[0], sizes.dtype) if sizes.fp8 else made[0]
        if torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad:
            carrier = _Dispatched.apply(self._rounds, route, [carrier], x)
        rows, scales = made if sizes.fp8 else (carrier, None)
        return ExpertTokens(rows, scales, route, carrier, route.counts[3 * sizes.ranks :])

    def combine(
        self, y: Tensor, topk_weights: Tensor, handle: Any, *, defer: bool = False
    ) -> Tensor:
        """`y` is laid out as what was received. Each token gets the weighted sum of its results."""
        sizes = self._sizes
        self._check("y", y, (*sizes.expert_rows, sizes.hidden), sizes.dtype)
        self._check("topk_weights", topk_weights, (handle.tokens, sizes.top_k))
        weights = topk_weights.float().contiguous()
        if torch.is_grad_enabled() and (y.requires_grad or weights.requires_grad):
            combined: Tensor = _Combine.apply(self._rounds, handle, y, weights)
        else:
            combined = y.new_empty(handle.tokens, sizes.hidden)
            self._rounds.combine(handle, aligned(y), combined, weights, None)
        if not defer:
            self.receive()
        return combined

    def receive(self) -> None:
        """Ends the call that was deferred. The next call would too."""
        self._rounds.finish()

    def mask(self, rank: int) -> None:
        """Leaves a rank out from now on."""
        if not 0 <= rank < self._sizes.ranks or rank == self._rank:
            raise ValueError(f"rank {self._rank} cannot mask rank {rank}")
        self._rounds.masked[rank] = 1

    def masked_ranks(self) -> list[int]:
        return self._rounds.masked.nonzero().flatten().tolist()

    def check(self) -> None:
        """Waits for the current stream, and raises the first fault that a kernel has met. On a GPU,
        a later call raises it otherwise."""
        if self._core:
            self._core.check()

    def close(self) -> None:
        if self._core:
            self._core.close(is_polite=True)

    def _check(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        payload.check_shape(self._rank, name, tensor, shape, self._device)
        if dtype not in (None, tensor.dtype):
            raise ValueError(f"rank {self._rank} gives {name} in {tensor.dtype}, and not {dtype}")


class _Dispatched(torch.autograd.Function):
    """Ties what has arrived to what was given."""

    @staticmethod
    def forward(ctx: Any, rounds: Rounds, route: Route, arrived: list[Tensor], _: Tensor) -> Tensor:
        ctx.rounds, ctx.route = rounds, route
        return arrived[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        summed = gradient.new_empty(ctx.route.tokens, gradient.shape[-1])
        ctx.rounds.combine(ctx.route, aligned(gradient), summed, None, None)
        ctx.rounds.finish()
        return None, None, None, summed


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rounds: Rounds, route: Route, y: Tensor, weights: Tensor) -> Tensor:
        combined, terms = (
            y.new_empty(route.tokens, y.shape[-1]),
            y.new_zeros(*weights.shape, y.shape[-1]),
        )
        rounds.combine(route, aligned(y), combined, weights, terms)
        ctx.rounds, ctx.route, ctx.shape = rounds, route, y.shape
        ctx.save_for_backward(weights, terms)
        return combined

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weights, terms = ctx.saved_tensors
        of_y = gradient.new_empty(ctx.shape)
        ctx.rounds.spread(
            ctx.route, aligned((gradient[:, None] * weights[..., None]).to(gradient.dtype)), of_y
        )
        ctx.rounds.finish()
        return None, None, of_y, (terms.float() * gradient[:, None].float()).sum(-1)
