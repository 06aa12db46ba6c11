"""gloo_job.py FOLDER FAULT...: a real job of four ranks for each fault, which rank 2 has.

Each leaves Flight Recorder dumps in FOLDER/FAULT/dumps and Kineto traces in FOLDER/FAULT/traces.
"""

import contextlib
import datetime
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANKS, CULPRIT, STEPS, FAULTY_STEP = 4, 2, 12, 7
TIMEOUT_S = 3


def train(rank, fault):
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    for step in range(STEPS):
        is_faulty = rank == CULPRIT and step == FAULTY_STEP
        time.sleep(0.15 if fault == "slow" and rank == CULPRIT else 0.01)
        if is_faulty and fault == "hung":
            time.sleep(TIMEOUT_S + 1)
            return
        dist.all_reduce(torch.ones(256), group=pairs[rank // 2])
        if is_faulty and fault == "mismatched":
            dist.broadcast(torch.ones(1024), 0)
        else:
            dist.all_reduce(torch.ones(1024))
        dist.all_gather_into_tensor(torch.empty(RANKS * 64), torch.ones(64))


def run_rank(rank, fault, folder):
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    dist.distributed_c10d.default_pg_timeout = timeout
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timeout)
    with torch.profiler.profile(record_shapes=True) as profile, contextlib.suppress(RuntimeError):
        train(rank, fault)
    dump = torch._C._distributed_c10d._dump_fr_trace()
    (folder / "dumps" / f"rank_{rank}").write_bytes(dump)
    profile.export_chrome_trace(str(folder / "traces" / f"{rank}.json"))
    os._exit(0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with torch.profiler.profile():  # Its imports take seconds, so the ranks share them.
        pass
    for fault in sys.argv[2:]:
        folder = Path(sys.argv[1], fault)
        for kind in ("dumps", "traces"):
            (folder / kind).mkdir(parents=True)
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, fault, folder)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
            process.kill()
