"""flash-attn's native module, which Transformer Engine imports and seldom calls."""

import importlib

__getattr__ = importlib.import_module("flash_attn.stand_in").lacking("varlen_", "fwd", "bwd")
