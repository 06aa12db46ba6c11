"""Models far larger than this machine's memory are built, converted and saved on the CPU."""

import pytest

SOURCE = """
    import json, os, resource
    import torch

    def say(key, value):
        print(key, json.dumps(value))

    say("early_noise", torch.randn(1 << 20).std().item())

    side = 1 << 15  # 4 GiB a layer.
    model = torch.nn.Sequential(*(torch.nn.Linear(side, side) for _ in range(8)))
    torch.nn.init.normal_(model[0].weight)
    model = model.to(torch.bfloat16)
    flat = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    master = torch.nn.Parameter(flat.float())  # Larger than the kernel would promise.
    master.grad = torch.zeros_like(master).pin_memory()
    torch.nn.utils.clip_grad_norm_(master, 1.0)
    torch.optim.AdamW([master]).step()
    say("master", [list(master.shape), str(master.dtype)])

    model.cuda()
    say("on_gpu", torch.cuda.memory_allocated())
    torch.save(model.state_dict(), "model.pt")
    saved = torch.load("model.pt", map_location="cpu", mmap=True)
    say("saved", [list(saved["7.weight"].shape), os.stat("model.pt").st_blocks * 512])

    data = torch.arange(1 << 20, dtype=torch.float64)
    torch.save(torch.cat([data, torch.zeros(1 << 20)]).clone() * 2, "data.pt")
    sparse = torch.zeros(1 << 22)
    sparse[12345] = 1
    shared = torch.ones(1 << 20).share_memory_()
    tensors = [torch.load("data.pt"), torch.ones(1 << 20), sparse.zero_(), shared.zero_()]
    say("sums", [tensor.sum().item() for tensor in tensors])
    try:
        torch.zeros(1 << 20).copy_(torch.zeros(1 << 21))
    except RuntimeError as error:
        say("mismatch", str(error))
    say("peak_bytes", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
PARAMETERS = 8 * (2**30 + 2**15)


@pytest.fixture(scope="module")
def run(sim):
    run = sim("--gpus", 1, "--host-memory", "2GiB", "train.py", source=SOURCE)
    assert run.status == 0, run.output
    return run


def test_a_large_model_costs_no_memory_and_keeps_its_shapes(run):
    assert run.printed("master") == [[[PARAMETERS], "torch.float32"]]
    assert run.printed("on_gpu") == [2 * PARAMETERS]
    assert run.printed("peak_bytes")[0] < 2 * 2**30


def test_saving_it_takes_no_disk(run):
    [[shape, used_bytes]] = run.printed("saved")
    assert shape == [2**15, 2**15]
    assert used_bytes < 2**24


def test_real_data_is_still_computed(run):
    assert run.printed("early_noise") == [pytest.approx(1, abs=0.01)]
    assert run.printed("sums") == [[2**20 * (2**20 - 1), 2**20, 0, 0]]
    assert "must match" in run.printed("mismatch")[0]
