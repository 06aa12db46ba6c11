"""A decoder under FSDP1, for published runs whose own model code is not a package."""

import functools
import json
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

RUN = json.loads(os.environ["PUBLISHED_RUN"])
MODEL, ROW, SETTINGS = RUN["model"], RUN["row"], RUN["settings"]
HIDDEN, FFN, HEAD, VOCABULARY = (int(MODEL[key]) for key in ("hidden", "ffn", "head_dim", "vocab"))
KEY_WIDTH = int(MODEL["kv_heads"]) * HEAD
IS_LLAMA = MODEL["mlp"] == "swiglu"
LENGTH = int(ROW["seq_len"])


class UnfusedRmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True))).type_as(x) * self.weight


Norm = UnfusedRmsNorm if IS_LLAMA else nn.LayerNorm
Linear = functools.partial(nn.Linear, bias=not IS_LLAMA)


def rotate(x, cos, sin):
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).type_as(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = Norm(HIDDEN), Norm(HIDDEN)
        self.qkv, self.out = Linear(HIDDEN, HIDDEN + 2 * KEY_WIDTH), Linear(HIDDEN, HIDDEN)
        self.up, self.down = Linear(HIDDEN, FFN), Linear(FFN, HIDDEN)
        self.gate = Linear(HIDDEN, FFN) if IS_LLAMA else None

    def body(self, x, angles):
        parts = self.qkv(self.norm1(x)).split([HIDDEN, KEY_WIDTH, KEY_WIDTH], dim=-1)
        q, k, v = (part.unflatten(-1, (-1, HEAD)) for part in parts)
        if IS_LLAMA:
            q, k = rotate(q, *angles), rotate(k, *angles)
        heads = (part.transpose(1, 2) for part in (q, k, v))
        y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=KEY_WIDTH < HIDDEN)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h) if IS_LLAMA else F.gelu(self.up(h)))

    def forward(self, x, angles):
        if ROW["activation_checkpointing"] == "full":
            return checkpoint(self.body, x, angles, use_reentrant=False)
        return self.body(x, angles)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.ModuleList(Block() for _ in range(int(MODEL["layers"])))
        self.norm = Norm(HIDDEN)
        self.head = (
            self.embedding if MODEL["tied_embeddings"] == "yes" else Linear(HIDDEN, VOCABULARY)
        )

    def forward(self, tokens, angles):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        logits = F.linear(self.norm(x), self.head.weight)
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def build():
    with torch.device("meta"):
        decoder = Decoder()
    sums_in_fp32 = SETTINGS.get("mixed_precision") == "DEFAULT"
    strategy = "HYBRID_SHARD" if "HSDP" in SETTINGS else SETTINGS.get("sharding", "FULL_SHARD")
    return fsdp.FullyShardedDataParallel(
        decoder,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        mixed_precision=fsdp.MixedPrecision(
            torch.bfloat16, torch.float32 if sums_in_fp32 else torch.bfloat16
        ),
        param_init_fn=lambda module: module.to_empty(device="cuda", recurse=False),
        device_id=torch.cuda.current_device(),
    )


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    angles = torch.empty(2, LENGTH, 1, HEAD // 2, device="cuda").unbind()
    tokens = torch.randint(VOCABULARY, (int(ROW["micro_batch"]), LENGTH), device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for _ in range(4):
            for _ in range(int(ROW["grad_accum"])):
                model(tokens, angles).backward()
            model.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
