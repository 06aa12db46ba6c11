"""The example workloads at the sizes that people run, through their real frameworks."""

import pytest

from gpupath.units import GIB

pytestmark = pytest.mark.full

TITAN = "-m torchtitan.train --job.config_file {examples}/titan/llama3_"
TITAN_8B, TITAN_70B = f"{TITAN}8b.toml", f"{TITAN}70b.toml"
LLAMA, RESNET = "{examples}/fsdp_llama.py", "{examples}/ddp_resnet_like.py"
MEGATRON, DEEPSPEED = "{examples}/megatron_gpt.py", "{examples}/deepspeed_hf.py"
MOE = "{examples}/moe_ep.py"
LARGE_GPU = "--gpu h100-96gb-hbm2e"
PIPELINE = "--parallelism.pipeline_parallel"

# GPUs, the line, and the peak GiB that each pipeline rank reserves. The peaks come from another
# virtual CUDA, written apart from ours, so they check the emulation and are no measurement.
ROWS = [
    (2, LLAMA, [0.65]),
    (8, f"{LLAMA} --tp 2 --replicate 2 --ac full --steps 2", [0.43]),
    (8, f"{LLAMA} --model 8b --seq 8192 --ac full --batch 2", [54.05]),
    (8, f"{LLAMA} --model 8b --seq 8192 --compile --steps 3", [70.22]),
    (64, f"{LLAMA} --model 70b --tp 8 --seq 8192 --batch 2 --ac full --steps 3", [45.59]),
    (8, RESNET, [12.40]),
    (8, f"{RESNET} --model 152 --precision fp16 --ac full --cudnn-benchmark", [10.47]),
    (8, f"{MEGATRON} --tp 2 --pp 2 --steps 3", [1.44, 0.90]),
    (
        16,
        f"{MEGATRON} --tp 2 --pp 4 --vpp 2 --steps 3 --distributed-optimizer --recompute selective",
        [0.66, 0.59, 0.62, 0.59],
    ),
    (
        8,
        f"{MEGATRON} --model 7b --tp 2 --pp 2 --accumulation 8 --recompute selective"
        " --distributed-optimizer --steps 3",
        [26.02, 25.75],
    ),
    (
        32,
        f"{MEGATRON} --model 22b --tp 8 --pp 2 --vpp 2 --recompute full --steps 3",
        [29.99, 29.62],
    ),
    (8, f"{MEGATRON} --experts 8 --ep 4 --steps 2", [3.41]),
    (
        8,
        f"{MEGATRON} --model 1.3b --experts 64 --layers 4 --ep 8 --micro-batch 4 --accumulation 2"
        " --steps 3",
        [37.13],
    ),
    (2, f"{DEEPSPEED} --zero 0", [0.82]),
    (8, f"{DEEPSPEED} --model 1b --zero 1 --micro-batch 4", [30.89]),
    (8, f"{DEEPSPEED} --model 7b --zero 2 --accumulation 2", [43.96]),
    (4, f"{MOE} --steps 2", [0.56]),
    (8, f"{MOE} --model 7b --seq 4096 --batch 2 --show-load", [37.78]),
    (32, f"{MOE} --model 7b --ep 16 --seq 4096 --batch 4 --ac full --show-load", [21.06]),
    (8, f"{LARGE_GPU} {TITAN_8B} --training.local_batch_size 2", [82.30]),
    (128, f"{LARGE_GPU} {TITAN_8B} --training.local_batch_size 2", [67.27]),
    (256, f"{LARGE_GPU} {TITAN_70B} --training.steps 3", [38.23]),
    (
        32,
        f"{TITAN_8B} --parallelism.context_parallel_degree 4 --training.seq_len 32768"
        " --training.steps 3",
        [41.88],
    ),
    (
        4,
        f"{TITAN_8B} --model.flavor debugmodel --training.seq_len 2048"
        f" --training.local_batch_size 8 --training.steps 2 {PIPELINE}_degree 2",
        [0.79, 11.70],
    ),
    (
        16,
        f"{TITAN_8B} {PIPELINE}_degree 2 --training.local_batch_size 4 --training.steps 3",
        [50.56, 64.44],
    ),
    (
        64,
        f"{TITAN_8B} {PIPELINE}_degree 4 --parallelism.tensor_parallel_degree 2"
        f" {PIPELINE}_schedule Interleaved1F1B --training.local_batch_size 8 --training.steps 2",
        [29.71, 26.48, 20.24, 41.66],
    ),
]


@pytest.fixture
def run(sim, frameworks, examples):
    def run(gpus, line, status=0):
        words = [word.format(examples=examples) for word in line.split()]
        done = sim("--python", frameworks, "--gpus", gpus, *words, folder=frameworks.parent.parent)
        assert done.status == status, done.output
        return done.result

    return run


@pytest.mark.parametrize(("gpus", "line", "peaks_gib"), ROWS, ids=range(len(ROWS)))
def test_a_workload_runs_in_its_known_memory(run, gpus, line, peaks_gib):
    result = run(gpus, line)
    assert result["step_time_s"] > 0
    found_gib = [rank["peak_reserved_bytes"] / GIB for rank in result["by_rank"]]
    assert found_gib == pytest.approx(peaks_gib, rel=0.02, abs=0.03)


def test_zero_3_reserves_more_when_its_host_runs_ahead(run, tmp_path):
    """Blocks that another stream has used are free only once the GPU is past them. The other
    virtual CUDA's GPU was never behind, as ours is not on a very slow host."""
    slow = tmp_path / "slow.toml"
    slow.write_text('version = 1\n[[hosts]]\nlike = "dgx-h100"\ncpu_speed = 0.05\n')
    line = f"{DEEPSPEED} --model 13b --zero 3 --ac full --micro-batch 2 --seq 4096 --steps 3"
    ahead, behind = run(8, line), run(8, f"--cluster {slow} {line}")
    assert behind["peak_reserved_bytes"] / GIB == pytest.approx(48.24, rel=0.02)
    assert ahead["peak_allocated_bytes"] == behind["peak_allocated_bytes"]
    assert ahead["peak_reserved_bytes"] > behind["peak_reserved_bytes"]


def test_llama_8b_with_no_recomputation_runs_out_in_its_first_step(run):
    result = run(8, f"{LLAMA} --model 8b --seq 8192 --batch 2", status=3)
    assert result["step_times_s"] == []


def test_a_pipeline_whose_data_parallel_size_is_no_power_of_two(run):
    flags = "--tp 2 --pp 4 --layers 8 --vpp 2 --accumulation 8 --distributed-optimizer"
    result = run(48, f"{MEGATRON} {flags}")
    stages = [(rank["rank"], rank["stands_for"]) for rank in result["by_rank"]]
    assert stages == [(0, 12), (12, 12), (24, 12), (36, 12)]


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"{MEGATRON} --model 7b --layers 8 --tp 2 --steps 3", "--recompute"),
        (f"{TITAN_8B} --training.seq_len 4096 --training.steps 3", "--activation_checkpoint.mode"),
        (f"{DEEPSPEED} --model 1b --micro-batch 4 --steps 3", "--ac"),
    ],
    ids=["megatron", "torchtitan", "deepspeed"],
)
def test_recomputation_trades_time_for_memory(run, line, flag):
    kept, recomputed = (run(8, f"{line} {flag} {mode}") for mode in ("none", "full"))
    assert recomputed["peak_allocated_bytes"] < 0.95 * kept["peak_allocated_bytes"]
    assert recomputed["step_time_s"] > 1.1 * kept["step_time_s"]
