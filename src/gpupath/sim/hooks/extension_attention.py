"""Attention in Transformer Engine and flash-attn, under the names of PyTorch's own operators.

Their native functions take dozens of unnamed arguments, in an order that changes with each
release. The Python functions that call them have the same values under names that stay.
"""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

Arguments = dict[str, Any]

_BOTTOM_RIGHT = 2  # PyTorch's number for the causal mask that aligns the last query and key.


def _lengths(starts: torch.Tensor) -> list[int]:
    """Read from memory, since an operator would be timed."""
    values = (ctypes.c_int32 * starts.numel()).from_address(starts.data_ptr())
    return [end - start for start, end in itertools.pairwise(values)]


def _packing(query_starts: torch.Tensor, key_starts: torch.Tensor, longest: int) -> Arguments:
    pairs = sum(q * k for q, k in zip(_lengths(query_starts), _lengths(key_starts), strict=False))
    return {"cum_seq_q": query_starts, "max_q": int(longest), "packed_pairs": pairs}


def _operands(named: Mapping[str, Any], *, tokens_first: bool = False) -> Arguments:
    def describe(tensor: torch.Tensor) -> dict[str, Any]:
        shape = list(tensor.shape)
        if tokens_first:
            shape[:2] = shape[1::-1]
        return {"dtype": "", "itemsize": tensor.element_size(), "shape": shape, "strides": []}

    return {name: describe(named[name[0]]) for name in ("query", "key", "value")}


def _transformer_engine(named: Mapping[str, Any]) -> Arguments:
    layout, mask = named["qkv_layout"], named["attn_mask_type"]
    left, right = named["window_size"]
    arguments = {
        "attention": "cudnn",
        **_operands(named, tokens_first=layout.startswith("sb")),
        "is_causal": "causal" in mask,
        "custom_mask_type": _BOTTOM_RIGHT if "bottom_right" in mask else 0,
        "window_size_left": left,
        "window_size_right": right,
        "dropout_p": named["dropout"],
        "attn_bias": named.get("attn_bias"),
    }
    if layout.startswith("t"):
        arguments |= _packing(named["cu_seqlens_q"], named["cu_seqlens_kv"], named["max_seqlen_q"])
    return arguments


def _flash_attn(named: Mapping[str, Any]) -> Arguments:
    left, right = named.get("window_size") or (
        named["window_size_left"],
        named["window_size_right"],
    )
    arguments = {
        "attention": "flash",
        **_operands(named),
        "is_causal": named["causal"],
        "window_size_left": left,
        "window_size_right": right,
        "dropout_p": named["dropout_p"],
    }
    if "cu_seqlens_q" in named:
        arguments |= _packing(named["cu_seqlens_q"], named["cu_seqlens_k"], named["max_seqlen_q"])
    return arguments


_READERS: dict[str, Callable[[Mapping[str, Any]], Arguments]] = {
    "transformer_engine_torch.fused_attn_fwd": _transformer_engine,
    "transformer_engine_torch.fused_attn_bwd": _transformer_engine,
    "flash_attn_2_cuda.fwd": _flash_attn,
    "flash_attn_2_cuda.bwd": _flash_attn,
    "flash_attn_2_cuda.varlen_fwd": _flash_attn,
    "flash_attn_2_cuda.varlen_bwd": _flash_attn,
}


def read(function: str, caller: FrameType) -> Arguments | None:
    """None for any other function, or caller. The engine then names attention as unpriced."""
    try:
        return _READERS[function](caller.f_locals)
    except KeyError:
        return None
