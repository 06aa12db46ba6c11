"""A stack of linear layers, split into pipeline stages that are each sharded with FSDP2."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LAYERS_PER_RANK = 8
SCHEDULES = {  # PyTorch's name, and where a rank's stages lie
    "gpipe": ("ScheduleGPipe", "single"),
    "1f1b": ("Schedule1F1B", "single"),
    "interleaved": ("ScheduleInterleaved1F1B", "loop"),
    "breadth-first": ("ScheduleLoopedBFS", "loop"),
    "zero-bubble": ("ScheduleInterleavedZeroBubble", "loop"),
    "zero-bubble-v": ("ScheduleZBVZeroBubble", "v"),
    "dualpipe-v": ("ScheduleDualPipeV", "v"),
}


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--stages", type=int, default=2, help="ranks in a pipeline")
    ap.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    ap.add_argument("--microbatches", type=int, default=4)
    ap.add_argument("--width", type=int, default=4096)
    ap.add_argument("--steps", type=int, default=4)
    args = ap.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    shape = (args.stages, dist.get_world_size() // args.stages)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("pipeline", "shard"))
    index = mesh["pipeline"].get_local_rank()

    name, placement = SCHEDULES[args.schedule]
    second = {"single": [], "loop": [args.stages + index], "v": [2 * args.stages - 1 - index]}
    indices = [index, *second[placement]]
    stages = []
    for each in indices:
        depth = range(LAYERS_PER_RANK // len(indices))
        layers = nn.Sequential(*(nn.Linear(args.width, args.width, device=device) for _ in depth))
        fully_shard(layers, mesh=mesh["shard"])
        count, group = args.stages * len(indices), mesh["pipeline"].get_group()
        stages.append(pipelining.PipelineStage(layers, each, count, device, group=group))
    schedule = getattr(pipelining, name)(
        stages[0] if placement == "single" else stages,
        args.microbatches,
        loss_fn=nn.functional.mse_loss,
    )
    optimizer = torch.optim.AdamW(p for stage in stages for p in stage.submod.parameters())
    batch = torch.randn(args.microbatches * 8192, args.width, device=device)

    for step in range(1, args.steps + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        schedule.step(*[batch] * stages[0].is_first, target=batch if stages[-1].is_last else None)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            print(f"step {step} time_s {time.perf_counter() - start:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
