"""Real Inductor and Triton on the virtual GPU."""

import pytest

from gpupath.units import GIB

SOURCE = """
    import json, torch, triton, triton.language as tl

    def seconds(run):
        run()
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    @triton.jit
    def double(source, target, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + at, 2 * tl.load(source + at))

    def chain(x):
        return ((x + 1) * 2).relu().sin()

    x = torch.empty(2**28, device="cuda")
    y = torch.empty_like(x)
    fused, sliced = torch.compile(chain), torch.compile(lambda x: chain(x[: 2**26]))
    print("seconds", json.dumps({
        "one": seconds(lambda: x + 1),
        "eager": seconds(lambda: chain(x)),
        "fused": seconds(lambda: fused(x)),
        "sliced": seconds(lambda: sliced(x)),
        "own": seconds(lambda: double[(2**18,)](x, y, BLOCK=1024)),
    }))
    print("loss", torch.compile(lambda x: x.square().mean())(x).item())
"""


@pytest.fixture(scope="module")
def run(sim):
    run = sim("--gpus", 1, "train.py", source=SOURCE)
    assert run.status == 0, run.output
    return run


def test_a_kernel_costs_the_bytes_that_it_moves(run):
    [seconds] = run.printed("seconds")
    assert 2 * GIB / 3350e9 < seconds["one"] < 2 * GIB / 2500e9
    passes = {name: time_s / seconds["one"] for name, time_s in seconds.items()}
    expected = {"one": 1, "eager": 4, "fused": 1, "sliced": 0.25, "own": 1}
    assert passes == pytest.approx(expected, rel=0.1)


def test_nothing_is_unpriced_and_an_own_kernel_is_weakly_known(run):
    assert run.result["kernel_time_by_basis_s"].keys() == {"modelled", "weak"}


def test_a_compiled_result_reads_as_any_other(run):
    assert run.printed("loss") == [1.0]


def test_compiled_outputs_are_activations(run):
    assert run.result["memory"]["most_by_kind_bytes"]["weights"] == 0
