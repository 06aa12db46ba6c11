"""Tokens as they travel, and the checks that both modes make of them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpupath.comm import _native
from gpupath.comm.one_sided.windows import NUMBERS

GROUP = 128  # Channels that share a scale.
FP8 = torch.float8_e4m3fn
_LEAST_RANGE = 1e-4

Payload = Tensor | tuple[Tensor, Tensor]


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    if x.shape[-1] % GROUP:
        raise ValueError(f"FP8 needs a hidden size that {GROUP} divides, not {x.shape[-1]}")
    groups = torch.unflatten(x.detach().float(), -1, (x.shape[-1] // GROUP, GROUP))
    scales = groups.abs().amax(-1).clamp(min=_LEAST_RANGE) / torch.finfo(FP8).max
    return (groups / scales[..., None]).to(FP8).flatten(-2), scales


def planes_of(x: Payload, *, fp8: bool) -> list[Tensor]:
    """The rows, and their scales if they have any."""
    if isinstance(x, Tensor):
        check_summable(x)
        return [*quantized(x)] if fp8 else [x]
    rows, scales = x
    shape = (*rows.shape[:-1], rows.shape[-1] / GROUP)
    if (rows.dtype, scales.dtype, tuple(scales.shape)) != (FP8, torch.float32, shape):
        raise ValueError(f"give {FP8} rows, with a float32 scale for each {GROUP} channels")
    return [rows, scales]


def check_summable(rows: Tensor) -> None:
    if rows.dtype not in NUMBERS:
        raise ValueError(f"give bfloat16, float16 or float32 rows, not {rows.dtype}")


def check_shape(
    rank: int, name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device
) -> None:
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(
            f"rank {rank} gives {name} of shape {list(tensor.shape)} on {tensor.device}, and not "
            f"{list(shape)} on {device}"
        )


def check_experts(experts: int, ranks: int) -> None:
    if experts < 1 or experts % ranks:
        raise ValueError(f"{experts} experts do not divide among {ranks} ranks")


def checked_choices(topk_idx: Tensor) -> Tensor:
    if topk_idx.dim() != 2 or topk_idx.dtype not in (torch.int32, torch.int64):
        raise ValueError("topk_idx is int64 or int32, with a row for each token")
    if not 0 < topk_idx.shape[1] <= _native.MOST_CHOICES:
        raise ValueError(
            f"a token has 1 to {_native.MOST_CHOICES} choices, not {topk_idx.shape[1]}"
        )
    return topk_idx.long().contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Kernels read 16 bytes at a time."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def carrier_for(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory, through which the gradient of FP8 rows flows."""
    return rows.new_zeros((), dtype=dtype).expand(rows.shape)


@dataclass(frozen=True)
class Received:
    x: Tensor
    scales: Tensor | None  # If `x` is FP8.
    handle: Any  # For `combine`.
    _carrier: Tensor = field(repr=False)

    def dequantized(self) -> Tensor:
        """`x`, in the type that was given. Its gradient reaches the tokens even through FP8."""
        if self.scales is None:
            return self.x
        groups = torch.unflatten(self.x.float(), -1, (self.scales.shape[-1], GROUP))
        return (groups * self.scales[..., None]).flatten(-2).to(self._carrier.dtype) + self._carrier
