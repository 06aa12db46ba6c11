"""torchtitan imports this as its `custom_import`. It registers the model of a published run, and
restores the kernels that the run states and that later releases have replaced."""

import json
import os

import torch
from torch.nn.attention import SDPBackend
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.models.attention import ScaledDotProductAttention
from torchtitan.models.llama3 import TransformerModelArgs, llama3_configs
from torchtitan.protocols import train_spec

RUN = json.loads(os.environ["PUBLISHED_RUN"])
BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


class PublishedModel(TransformerModelArgs):
    def update_from_config(self, *arguments: object) -> None:
        super().update_from_config(*arguments)
        self.vocab_size = int(RUN["model"]["vocab"])  # In place of the tokenizer's.


def unfused_norm(norm: torch.nn.RMSNorm, x: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.eps)).type_as(
        x
    ) * norm.weight


def restore(model: dict[str, str], settings: dict[str, str]) -> None:
    llama3_configs["published"] = PublishedModel(
        dim=int(model["hidden"]),
        n_layers=int(model["layers"]),
        n_heads=int(model["heads"]),
        n_kv_heads=int(model["kv_heads"]),
        multiple_of=int(model["ffn"]),  # It rounds 8/3 of `dim` up to this.
    )
    ScaledDotProductAttention.backends = [BACKENDS[settings["attention"]]]
    if settings.get("norm") == "unfused":
        torch.nn.RMSNorm.forward = unfused_norm
    if settings.get("loss") == "eager":
        train_spec._train_specs["llama3"].build_loss_fn = lambda _: cross_entropy_loss


restore(RUN["model"], RUN["settings"])
