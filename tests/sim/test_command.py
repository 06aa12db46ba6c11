import shlex

import pytest

from gpupath import InputError
from gpupath.sim.command import parse_command


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train.py", "run.sh"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    ("line", "nodes", "per_node"),
    [
        ("train.py", None, None),
        ("python3 -u train.py", None, None),
        ("torchrun train.py", None, None),
        ("torchrun --standalone --nproc_per_node=4 train.py", None, 4),
        ("torchrun --nproc 2 train.py", None, 2),
        ("torchrun --nnodes 1:16 --nproc-per-node gpu -r 3 --rdzv-id=1 train.py", 16, None),
        ("A=1 python -m torch.distributed.run --nnodes=2 --tee 3 -- train.py", 2, None),
    ],
)
def test_launch_lines(line, nodes, per_node):
    command = parse_command(shlex.split(f"{line} --nnodes 9 -m x"))
    assert command.python_arguments == ("train.py", "--nnodes", "9", "-m", "x")
    assert (command.nodes, command.gpus_per_node) == (nodes, per_node)


@pytest.mark.parametrize("line", ["-m a.b", "python -m a.b", "torchrun --module --nnodes 2 a.b"])
def test_modules(line):
    assert parse_command(line.split()).python_arguments == ("-m", "a.b")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "nothing to run"),
        ("torchrun --nnodes", "needs a value"),
        ("torchrun --nnodes=$NODES train.py", "give a whole number"),
        ("torchrun --no-python train.py", "--no-python"),
        ("run.sh", "shell script"),
    ],
)
def test_bad_lines(line, cause):
    with pytest.raises(InputError, match=cause):
        parse_command(line.split())
