"""Hugging Face's Trainer, PEFT and DeepSpeed, from the lines that their users type."""

import pytest

pytestmark = pytest.mark.full

LAYERS, HIDDEN, FFN, KV, VOCABULARY = 80, 8192, 28672, 1024, 128256
PARAMETERS = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV + 3 * FFN + 2) + (2 * VOCABULARY + 1) * HIDDEN
RANK = 16
ADAPTERS = LAYERS * RANK * (9 * HIDDEN + 2 * KV + 3 * FFN)
TINY_PARAMETERS = 4 * 512 * (2 * 512 + 2 * 256 + 3 * 1536 + 2) + (2 * 8192 + 1) * 512


@pytest.fixture
def finetune(sim, frameworks, examples):
    def run(launcher, flags):
        line = f"--host-memory 8GB {launcher} train.py --model llama-70b --bf16 --max_steps 2"
        line += f" --per_device_train_batch_size 1 {flags}"
        done = sim("--python", frameworks, *line.split(), folder=examples / "finetune")
        assert done.status == 0, done.output
        assert any("taken from its config" in warning for warning in done.result["warnings"])
        return done.result

    return run


def test_70b_is_tuned_and_saved_with_fsdp(finetune):
    result = finetune("accelerate launch --config_file fsdp.yaml", "")
    assert result["world_size"] == 32
    # Accelerate keeps the weights in fp32, and Adam has two moments of each.
    state_bytes = result["memory"]["most_by_kind_bytes"]["optimizer"]
    assert state_bytes == pytest.approx(8 * PARAMETERS / 32, rel=0.02)


@pytest.mark.parametrize(
    ("nodes", "flags", "trained"),
    [(4, "", PARAMETERS), (1, f"--lora {RANK}", ADAPTERS)],
    ids=["all", "lora"],
)
def test_70b_is_tuned_and_saved_with_zero_3(finetune, nodes, flags, trained):
    flags += " --deepspeed zero3.json --gradient_checkpointing"
    result = finetune(f"deepspeed --num_nodes {nodes} --num_gpus 8", flags)
    # Each weight in bf16; and for those that train, an fp32 copy and two moments.
    least_bytes = (2 * PARAMETERS + 12 * trained) / (8 * nodes)
    assert result["memory"]["by_kind_bytes"]["weights"] >= 2 * PARAMETERS / (8 * nodes)
    assert least_bytes < result["peak_allocated_bytes"] < 2 * least_bytes


@pytest.mark.parametrize("stage", range(4))
def test_zero_shards_the_optimizer_state_from_stage_1(sim, frameworks, examples, stage):
    line = ("deepspeed", "--num_gpus", 4, examples / "deepspeed_hf.py")
    run = sim("--python", frameworks, *line, "--zero", stage, "--steps", 3)
    assert run.status == 0, run.output
    state_bytes = run.result["memory"]["most_by_kind_bytes"]["optimizer"]
    whole_bytes = 4 * TINY_PARAMETERS  # Two moments in bf16.
    assert state_bytes >= whole_bytes if stage == 0 else state_bytes < 2 * whole_bytes
    assert ("all_gather" in run.result["ops"]) == (stage > 0)
