"""An ordinary Gloo job. The rank named in its argument waits, in step 2, for the file `go`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def read_shard():
    Path("go").read_text()  # A named pipe, which blocks as a dead file server does.


dist.init_process_group("gloo")
rank = dist.get_rank()
total = 0
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(50), num_workers=1)):
    if step == 2:
        Path(f"started.{rank}").write_text(f"{os.getpid()}\n")
        if rank == int(sys.argv[1]):
            read_shard()
    dist.all_reduce(batch)
    total += int(batch)
Path(f"finished.{rank}").write_text(f"{total}\n")
dist.destroy_process_group()
