"""Training scripts from PyPI, unmodified, with the lines that docs/frameworks.md gives."""

import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

SCRIPTS = Path(__file__).with_name("scripts")
ROOT = SCRIPTS.parents[2]
TRL = "--num_processes 8 --model_name_or_path model --output_dir out"

# For each: its line, its GPUs, and the collective that its kind of parallelism needs.
LINES = {
    "trl sft": (
        f"trl sft {TRL} --dataset_name texts --use_peft --lora_target_modules all-linear",
        8,
        "all_reduce",
    ),
    "trl dpo": (f"trl dpo {TRL} --dataset_name pairs", 8, "all_reduce"),
    "open_clip": (
        "torchrun --nproc_per_node 4 -m open_clip_train.main --train-data captions.tsv "
        "--dataset-type csv --model ViT-B-32 --batch-size 32 --workers 1",
        4,
        "all_reduce",
    ),
    "ultralytics": (
        "--gpus 2 yolo detect train data=photos.yaml model=yolo11n.yaml device=0,1 batch=64 "
        "imgsz=320 workers=1",
        2,
        "all_reduce",
    ),
    "litgpt": (
        "litgpt finetune_full model --data JSON --data.json_path tasks.json "
        "--data.val_split_fraction 0.1 --devices 8 --train.global_batch_size 8",
        8,
        "reduce_scatter",
    ),
}


def install(frameworks, name, *packages):
    folder = ROOT / "build" / name
    pin = f"torch=={version('torch')}"
    make = [frameworks, ROOT / "scripts" / "borrowing_venv.py", folder, pin, *packages]
    subprocess.run(make, check=True)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def python(frameworks):
    return install(frameworks, "third-party", "-r", SCRIPTS / "third_party.txt")


@pytest.fixture(scope="module")
def data(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    subprocess.run([python, SCRIPTS / "third_party_data.py"], cwd=folder, check=True)
    return folder


def check(run, gpus, collective):
    assert run.status == 0, run.output
    assert run.result["world_size"] == gpus
    assert 0 < run.result["mfu"] < 0.7
    assert run.result["ops"][collective]["count"] > 0


@pytest.mark.parametrize("name", LINES)
def test_a_script_trains(sim, python, data, name):
    line, gpus, collective = LINES[name]
    check(sim("--python", python, "--steps", 3, *line.split(), folder=data), gpus, collective)


def test_the_newest_torchtitan_trains(sim, frameworks, data):
    python = install(frameworks, "torchtitan-0.3", "torchtitan==0.3.0")
    line = (
        "torchrun --nproc_per_node 8 -m torchtitan.train --module llama3 "
        "--config llama3_debugmodel --hf_assets_path model --dataloader.dataset_path texts"
    )
    check(sim("--python", python, "--steps", 3, *line.split(), folder=data), 8, "reduce_scatter")
