"""An ordinary PyTorch program. It holds argv[1] MiB on the GPU, and changes and checks all of it
until the file argv[2] appears."""

import os
import sys
from pathlib import Path

import torch

size_mib, stop = int(sys.argv[1]), Path(sys.argv[2])
torch.manual_seed(os.getpid())
pattern = torch.randint(1 << 30, (1 << 21,))  # 16 MiB.
small = [torch.full((100,), index, device="cuda") for index in range(50)]
rows = [(pattern + 1000 * index).cuda() for index in range(size_mib // 16)]
rounds = 0
while not stop.exists():
    rounds += 1
    for index, row in enumerate(rows):
        row += 1
        assert torch.equal(row.cpu(), pattern + (1000 * index + rounds)), (index, rounds)
    assert [int(tensor.sum()) for tensor in small] == list(range(0, 5000, 100))
print(rounds)
