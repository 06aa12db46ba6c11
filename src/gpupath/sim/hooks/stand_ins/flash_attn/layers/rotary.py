"""transformers imports these wherever it finds flash-attn, and few models call them."""

from ..stand_in import lacking

__getattr__ = lacking("apply_rotary")
