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

SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--stages", type=int, default=2)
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

    layers = nn.Sequential(*(nn.Linear(args.width, args.width, device=device) for _ in range(8)))
    fully_shard(layers, mesh=mesh["shard"])
    stage = pipelining.PipelineStage(
        layers, index, args.stages, device, group=mesh["pipeline"].get_group()
    )
    schedule = SCHEDULES[args.schedule](stage, args.microbatches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(layers.parameters())
    batch = torch.randn(args.microbatches * 8192, args.width, device=device)

    for step in range(1, args.steps + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        schedule.step(*[batch] * stage.is_first, target=batch if stage.is_last else None)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            print(f"step {step} time_s {time.perf_counter() - start:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
