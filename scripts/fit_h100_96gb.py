"""Fit the unpublished peak of the 96 GB H100 to one published run, and print it for gpus.toml.

The run is torchtitan's Llama 3 8B on 8 of these GPUs at 500 W. Record it with torchtitan 0.1.0,
from a folder in which examples/titan/make_assets.py has run:

    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True gpupath sim --gpus 8 --gpu h100-96gb-hbm2e \\
        --record titan.rec -m torchtitan.train --job.config_file examples/titan/llama3_8b.toml \\
        --training.local_batch_size 2 --optimizer.implementation foreach
    python scripts/fit_h100_96gb.py titan.rec
"""

import argparse
import dataclasses
import sys
from pathlib import Path
from unittest import mock

from scipy.optimize import brentq

from gpupath.cluster.gpus import find_gpu, known_gpus
from gpupath.engine.recording import Recording, load_recording
from gpupath.engine.replay import replay_recording

GPU = "h100-96gb-hbm2e"
# pytorch/torchtitan@820504e20, benchmarks/llama3_h100_202412_torchtitan.md.
PUBLISHED_STEP_S = 2 * 8192 / 5762
# The rerun fuses RMSNorm, so it should be faster than the published run: by 10%, says the model.
# People will compare the two as they are, so the fit allows it only this much.
RERUN_STEP_S = PUBLISHED_STEP_S / 1.045
NVL_BF16_TFLOPS = 835  # The peak lies between the H100 NVL's and the H100 SXM's.
RATES = ("fp32_tflops", "tf32_tflops", "bf16_tflops", "fp8_tflops", "int8_tops")


def rates_at(bf16_tflops: float) -> dict[str, float]:
    """It is the SXM's chip, so a lower peak is a lower clock, and every rate falls alike."""
    sxm = find_gpu("h100-sxm-80gb")
    return {rate: getattr(sxm, rate) * bf16_tflops / sxm.bf16_tflops for rate in RATES}


def step_time_s(recording: Recording, bf16_tflops: float) -> float:
    trial = dataclasses.replace(find_gpu(GPU), **rates_at(bf16_tflops))
    with mock.patch.dict(known_gpus(), {GPU: trial}):
        seconds = replay_recording(recording).prediction.step_time_s
    if seconds is None:
        sys.exit("the recording has no steady step; record at least three")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Fit the peak of {GPU}.")
    parser.add_argument("recording", type=Path)
    recording = load_recording(parser.parse_args().recording)
    if (recording.setting.build_cluster().gpu_of(0).name, recording.setting.gpus) != (GPU, 8):
        parser.error(f"record the run with --gpus 8 --gpu {GPU}")

    least, most = NVL_BF16_TFLOPS, find_gpu("h100-sxm-80gb").bf16_tflops
    slowest_s, fastest_s = step_time_s(recording, least), step_time_s(recording, most)
    print(f"# A step takes {slowest_s:.3f} s at {least} TFLOPS and {fastest_s:.3f} s at {most}.")
    if not fastest_s <= RERUN_STEP_S <= slowest_s:
        sys.exit(f"no possible peak gives {RERUN_STEP_S:.3f} s; find the cause")
    peak = brentq(
        lambda tflops: step_time_s(recording, tflops) - RERUN_STEP_S, least, most, xtol=0.5
    )
    for rate, value in rates_at(round(peak)).items():
        print(f"{rate} = {value:.4g}")


if __name__ == "__main__":
    main()
