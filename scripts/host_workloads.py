"""Workloads that load the host in different ways, for fit_host.py.

    host_workloads.py STEPS NAME...

After each step it prints the CPU time that the step took on the main and autograd threads, and
that of a probe. It then sleeps for LAP_S, which marks the same place in a recording.
"""

import copy
import functools
import gc
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

EXAMPLES = Path(__file__).parent.parent / "examples"
LAP_S = 0.001
IS_TIMING = "GPUPATH_VGPU_TIMED" not in os.environ  # Otherwise sim is counting.


def cpu_ns():
    def clock_of(thread_id):  # Linux's name for a thread's CPU clock.
        return (~thread_id << 3) | 6

    threads = [
        int(task.name)
        for task in Path("/proc/self/task").iterdir()
        if int(task.name) == os.getpid() or (task / "comm").read_text().startswith("pt_autograd")
    ]
    return lambda: sum(time.clock_gettime_ns(clock_of(thread)) for thread in threads)


class ProbeLayer(nn.Module):
    """It has no nn.Linear, which DeepSpeed patches."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1024, 1024, device="cuda"))
        self.before = nn.Sequential(nn.LayerNorm(1024, device="cuda"), nn.Dropout())
        self.after = nn.Sequential(nn.GELU(), nn.RMSNorm(1024, device="cuda"), nn.Softmax(-1))

    def forward(self, x):
        heads = (self.before(x) @ self.weight).unflatten(-1, (16, 64)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, -heads, heads.sin())
        return x + self.after(torch.cat(mixed.unbind(1)[:2] * 8, dim=-1))


@functools.cache
def probe():
    """A fixed step, whose time shows how far other load slows this core just now."""
    return training(nn.Sequential(*(ProbeLayer() for _ in range(6))), 64, 128, 1024)


class Laps:
    def __init__(self, name):
        self.name = name
        self.clock = None

    def end(self):
        spent_ns = self.clock() - self.began_ns if self.clock else 0
        self.clock = self.clock or cpu_ns()
        probe_ns = 0
        if IS_TIMING:
            probe()()  # Brings it into the caches.
            began_ns = self.clock()
            probe()()
            probe_ns = self.clock() - began_ns
        print("lap", self.name, spent_ns, probe_ns, flush=True)
        time.sleep(LAP_S)
        torch.cuda.synchronize()
        self.began_ns = self.clock()


def training(model, *shape, optimizer=torch.optim.AdamW, **settings):
    update = optimizer(model.parameters(), lr=1e-3, **settings)
    batch = torch.randn(shape, device="cuda")

    def step():
        model(batch).sum().backward()
        update.step()
        update.zero_grad()

    return step


def mlp(layers=48):
    pairs = ((nn.Linear(1024, 1024), nn.ReLU()) for _ in range(layers))
    return nn.Sequential(*(part for pair in pairs for part in pair)).cuda()


def encoder():
    layer = nn.TransformerEncoderLayer(1024, 16, batch_first=True, device="cuda")
    return nn.Sequential(*(copy.deepcopy(layer) for _ in range(8)))


def autocast():
    return torch.autocast("cuda", torch.bfloat16)(training(encoder(), 8, 128, 1024, fused=True))


def recurrent():
    cell = nn.LSTMCell(1024, 1024, device="cuda")
    x = torch.randn(128, 1024, device="cuda")

    def step():
        state = None
        for _ in range(100):
            state = cell(x, state)
        state[0].sum().backward()

    return step


def collectives():
    x, side = torch.randn(1 << 20, device="cuda"), torch.cuda.Stream()
    gathered = x.new_empty(dist.get_world_size() << 20)

    def step():
        for _ in range(50):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                dist.all_gather_into_tensor(gathered, x)
            dist.all_reduce(x)

    return step


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.TransformerEncoderLayer])
    return training(FullyShardedDataParallel(encoder(), auto_wrap_policy=policy), 8, 128, 1024)


def language_model(kind, **sizes):
    import transformers

    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=8, **sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama():
    return language_model("llama", hidden_size=2048, num_attention_heads=16)


def fine_tuning(model):
    update = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    tokens = torch.zeros(2, 256, dtype=torch.long, device="cuda")
    model.train()

    def step():
        model(input_ids=tokens, labels=tokens).loss.backward()
        update.step()
        update.zero_grad()

    return step


def lora():
    import peft

    return fine_tuning(peft.get_peft_model(llama(), peft.LoraConfig(r=256)))


def decoding():
    """What `generate` does, less its stopping rule, which needs values."""
    model, token = llama().eval(), torch.zeros(256, 1, dtype=torch.long, device="cuda")

    @torch.no_grad()
    def step():
        cache = None
        for _ in range(4):
            cache = model(input_ids=token, past_key_values=cache).past_key_values

    return step


STEPS = {
    "recurrent": recurrent,
    "collectives": collectives,
    "mlp-sgd": lambda: training(mlp(), 256, 1024, optimizer=torch.optim.SGD),
    "mlp-adam-loop": lambda: training(mlp(), 256, 1024, foreach=False),
    "mlp-ddp": lambda: training(nn.parallel.DistributedDataParallel(mlp()), 256, 1024),
    "encoder": lambda: training(encoder(), 8, 128, 1024),
    "encoder-autocast": autocast,
    "encoder-fsdp1": fsdp1,
    "hf-gpt2": lambda: fine_tuning(language_model("gpt2")),
    "hf-llama": lambda: fine_tuning(llama()),
    "hf-lora": lora,
    "hf-decoding": decoding,
}
LLAMA = "fsdp_llama.py --model 8b --layers 4 --seq 512"
MEGATRON = "megatron_gpt.py --model 7b --layers 4 --seq 512 --accumulation 2"
DEEPSPEED = "deepspeed_hf.py --model 7b --layers 4 --seq 128"
SCRIPTS = {
    "resnet-ddp": "ddp_resnet_like.py --batch 8",
    "fsdp2": LLAMA,
    "fsdp2-recompute": f"{LLAMA} --ac full",
    "fsdp2-tp": f"{LLAMA} --tp 2",
    "megatron-tp": f"{MEGATRON} --tp 2 --distributed-optimizer",
    "zero2": f"{DEEPSPEED} --zero 2",
    "zero3": f"{DEEPSPEED} --zero 3",
    "zero3-recompute": f"{DEEPSPEED} --zero 3 --ac full --accumulation 2",
    "zero3-1b": "deepspeed_hf.py --model 1b --layers 8 --seq 512 --zero 3",
}


def run_steps(name, steps):
    step, laps = STEPS[name](), Laps(name)
    for _ in range(steps):
        step()
        laps.end()


def run_script(name, steps):
    """A lap ends when the script prints, which each does once a step."""
    script, *arguments = SCRIPTS[name].split()
    sys.argv = [str(EXAMPLES / script), *arguments, "--steps", str(steps)]
    laps = Laps(name)
    runpy.run_path(sys.argv[0], {"print": lambda *_, **__: laps.end()}, "__main__")


if __name__ == "__main__":
    count, *names = sys.argv[1:]
    # The scripts share one process group, since DeepSpeed remembers the first that it sees.
    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None
    if IS_TIMING:
        probe()()
    for each in names:
        (run_steps if each in STEPS else run_script)(each, int(count))
        gc.collect()
