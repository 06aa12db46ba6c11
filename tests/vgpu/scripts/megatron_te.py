"""Usage: megatron_te.py SETTINGS EXAMPLE [ARGUMENT]...

Runs the Megatron example on Transformer Engine's layers, with JSON `SETTINGS` in its config.
"""

import functools
import json
import runpy
import sys

from megatron.core import transformer
from megatron.core.models.gpt import gpt_layer_specs

settings = json.loads(sys.argv[1])
gpt_layer_specs.get_gpt_layer_local_spec = functools.partial(
    gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec,
    moe_grouped_gemm=settings.get("moe_grouped_gemm", False),
)
transformer.TransformerConfig = functools.partial(transformer.TransformerConfig, **settings)
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
