"""gpupath.comm's dispatch and combine in the simulator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SIZES = "--device cuda --dtype bfloat16 --experts 32 --top-k 8 --hidden 4096 --ffn 256 --steps 3"


@pytest.fixture(scope="module")
def train(sim, examples):
    def run(mode, tokens):
        script = examples / "moe_one_sided.py", *SIZES.split(), "--mode", mode, "--tokens", tokens
        done = sim("--gpus", 16, "--record", "run.rec", *script)
        assert done.status == 0, done.output
        return done

    return run


def test_high_throughput_mode_beats_all_to_all_across_two_nodes_and_replays(train):
    ours, plain = train("throughput", 4096), train("all-to-all", 4096)
    assert ours.result["step_time_s"] < 0.8 * plain.result["step_time_s"]
    replay = [Path(sys.executable).with_name("gpupath"), "replay", "run.rec", "--json", "-"]
    slower = subprocess.check_output(
        [*replay, "--nic-gbps", "100", "--service"], cwd=ours.folder, timeout=100
    )
    assert json.loads(slower)["step_time_s"] > 1.1 * ours.result["step_time_s"]


@pytest.mark.full
def test_low_latency_mode_sends_a_token_once_for_a_rank_and_its_results_apart(train):
    times_s = train("low-latency", 128).result["collective_time_s"]
    assert 0 < times_s["moe_low_latency_dispatch"] < times_s["moe_low_latency_combine"]
