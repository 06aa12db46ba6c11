"""What one of Inductor's flex_attention kernels computes, from its arguments."""

import ctypes
import math
from typing import Any

import torch

from . import link


def _total(counts: torch.Tensor) -> int:
    """Read in place, as a copy would be recorded."""
    return sum((ctypes.c_int32 * counts.numel()).from_address(counts.data_ptr()))


def _share_of_scores(arguments: dict[str, Any]) -> float:
    partial, full = arguments["arg_KV_NUM_BLKS"], arguments["arg_FULL_KV_NUM_BLKS"]
    blocks = _total(partial) + _total(full)
    if not blocks:
        link.notice("A block mask of flex_attention was not computed, and is taken to be causal.")
        return 0.5
    return float(blocks / partial.numel() / arguments["arg_KV_IDX"].size(-1))


def describe_flex(arguments: dict[str, Any]) -> dict[str, Any]:
    """Empty for any other template."""
    if not {"arg_V", "arg_KV_NUM_BLKS"} <= arguments.keys():
        return {}
    # A tensor that is passed twice has only its last name.
    value = arguments["arg_V"]
    key = arguments.get("arg_K", value)
    query = arguments.get("arg_Q", key)
    return {
        "queries": (math.prod(query.shape[:-3]), *query.shape[-3:]),
        "keys": key.shape[-3:-1],
        "value_dim": value.size(-1),
        "itemsize": query.itemsize,
        "share_of_scores": _share_of_scores(arguments),
        "is_backward": "arg_DO" in arguments,
    }
