"""What real_share.py runs: `share_workload.py SHARE STOP` holds that share of the GPU, and prints a
digest of the same work again and again until the file STOP appears. With no arguments it prints
how fast two plain copies go each way at once."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch

IS_EMULATED = "GPUPATH_VGPU_BOARD" in os.environ  # It computes nothing for Triton and cuDNN.
ROW_BYTES = 16 << 20


def duplex_rate():
    on_gpu = torch.empty(2, 4 * ROW_BYTES, dtype=torch.uint8, device="cuda")
    on_host = torch.empty_like(on_gpu, device="cpu", pin_memory=True)
    copies = [
        (torch.cuda.Stream(), *ends)
        for ends in zip((on_gpu[0], on_host[1]), (on_host[0], on_gpu[1]), strict=True)
    ]
    for count in (2, 16):
        start = time.perf_counter()
        for stream, target, source in copies * count:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
    return count * on_gpu[0].nbytes / (time.perf_counter() - start)


def work(share, stop):
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    pattern = torch.randint(1 << 30, (ROW_BYTES // 8,)).cuda()
    count = int(share * torch.cuda.mem_get_info()[1]) // ROW_BYTES
    rows = [pattern + index for index in range(count)]
    images, filters = torch.randn(8, 16, 32, 32).cuda(), torch.randn(16, 16, 3, 3).cuda()
    matrix = torch.randn(256, 256).cuda()
    scale = lambda x: x * 3 + 1  # noqa: E731
    by_triton = scale if IS_EMULATED else torch.compile(scale)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        by_graph = rows[0][:1000] * 2
    while True:
        by_graph.zero_()
        graph.replay()
        results = [by_graph, by_triton(matrix), matrix @ matrix]
        results += [] if IS_EMULATED else [torch.conv2d(images, filters)]
        results.append(torch.stack([row.sum() for row in rows]))
        digest = hashlib.sha256(b"".join(result.cpu().numpy().tobytes() for result in results))
        print(digest.hexdigest(), flush=True)
        if stop.exists():
            return


if len(sys.argv) > 1:
    work(float(sys.argv[1]), Path(sys.argv[2]))
else:
    print(duplex_rate())
