"""Faults put into a model of a job, or into a real one, and found again from its files."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

SHAPES = [(2, 2, 2), (4, 2, 1), (1, 4, 3), (2, 3, 1), (4, 1, 2)]  # Tensor, data and pipeline.
RAILS = [(rank, rank + 4) for rank in range(4)]
HOSTS = [(0, 1, 2, 3), (4, 5, 6, 7)]


def write(jobs, job, folder, source):
    folder.mkdir()
    if source in ("dumps", "json", "unfinished", "all"):
        jobs.write_dumps(
            job, folder, as_json=source == "json", only_unfinished=source == "unfinished"
        )
    if source in ("2.14", "2.19", "2.23", "all"):
        jobs.write_logs(job, folder, source)
    if source in ("2.14", "2.19", "2.23", "watchdog", "all"):
        jobs.write_timeouts(job, folder)
    return folder


@pytest.mark.parametrize("source", ["dumps", "json", "2.19", "2.23", "all"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_healthy_job_is_counted_once_and_not_blamed(jobs, explain, tmp_path, shape, source):
    job = jobs.run(jobs.training(*shape))
    result = explain(write(jobs, job, tmp_path / "job", source))
    assert (result["diagnosis"]["kind"], result["world_size"]) == ("none", job.size)
    assert (result["ops"], result["pairs"]) == jobs.traffic(job)


def test_an_old_log_joins_groups_by_size_and_says_so(jobs, explain, tmp_path):
    job = jobs.run(jobs.training(4, 2, 1))
    result = explain(write(jobs, job, tmp_path / "job", "2.14"))
    assert (result["ops"], result["pairs"]) == jobs.traffic(job)
    assert any("no commId" in warning for warning in result["warnings"])


@pytest.mark.parametrize("source", ["dumps", "unfinished", "2.19", "2.23", "watchdog", "all"])
def test_waits_are_followed_to_the_rank_that_stopped(jobs, verdict, tmp_path, source):
    pick = random.Random(source)
    for trial in range(25):
        job = jobs.training(*pick.choice(SHAPES))
        rank = pick.randrange(job.size)
        calls = len(job.programs[rank])
        stop = (rank, pick.randrange(calls // 4, calls))
        job = jobs.run(job, stop=stop, run_ahead=pick.choice([0, 2, 9]))
        folder = write(jobs, job, tmp_path / str(trial), source)
        # If the last rank alone is silent, the watchdog's lines may not show that there is one.
        may_not_show = source == "watchdog" and rank == job.size - 1
        assert verdict(folder) in [("missing_rank", [rank]), *[("unknown", [])] * may_not_show], (
            trial
        )


@pytest.mark.parametrize("source", ["dumps", "unfinished", "2.23", "watchdog", "all"])
def test_a_mismatch_in_a_subgroup_is_the_minoritys(jobs, verdict, tmp_path, source):
    pick = random.Random(source)
    for trial in range(10):
        job = jobs.training(4, pick.choice([2, 3]), 1)
        rank, call = pick.randrange(job.size), 4 * pick.randrange(4)
        job = jobs.run(job, alter=(rank, call), run_ahead=pick.choice([0, 5]))
        assert verdict(write(jobs, job, tmp_path / str(trial), source)) == ("mismatch", [rank])


def test_of_two_members_the_one_that_breaks_the_habit_is_wrong(jobs, verdict, tmp_path):
    jobs.write_logs(jobs.run(jobs.training(2, 1, 1), alter=(0, 6)), tmp_path)
    assert verdict(tmp_path) == ("mismatch", [0])


def test_a_rank_that_left_no_dump_is_blamed_only_if_few_did(jobs, verdict, tmp_path):
    job = jobs.run(jobs.training(2, 4, 1), stop=(5, 6))
    jobs.write_dumps(job, tmp_path, without=[5])
    assert verdict(tmp_path) == ("missing_rank", [5])
    for rank in (4, 6, 7):
        (tmp_path / f"trace_rank_{rank}").unlink()
    assert verdict(tmp_path) == ("unknown", [])


def test_groups_used_in_another_order_deadlock(jobs, verdict, tmp_path):
    job = jobs.training(4, 2, 1)
    program = job.programs[2]
    program[4:8] = [program[7], *program[4:7]]
    jobs.write_dumps(jobs.run(job), tmp_path)
    assert verdict(tmp_path) == ("mismatch", [2])


@pytest.mark.parametrize("source", ["dumps", "2.19", "watchdog"])
def test_an_operation_that_all_came_to_has_no_known_cause(jobs, explain, tmp_path, source):
    job = jobs.run(jobs.training(1, 8, 1))
    job.done, job.made = [2] * 8, [3, 4, 3, 5, 3, 3, 4, 3]
    diagnosis = explain(write(jobs, job, tmp_path / "job", source))["diagnosis"]
    assert (diagnosis["kind"], diagnosis["ranks"]) == ("unknown", [])
    assert any("gpupath record" in line for line in diagnosis["advice"])


def noisy(time_us):
    pick = random.Random(0)
    return lambda *where: round(time_us(*where) * pick.uniform(1, 1.1))


def test_a_straggler_is_told_from_the_ranks_that_it_makes_late(jobs, verdict, tmp_path):
    def time_us(rank, group, step):  # Its host waits for rank 6, and then the rails for its host.
        return 3000 + 20_000 * (rank in (4, 5, 7) if group in HOSTS else rank < 4)

    jobs.write_inspector(tmp_path, HOSTS + RAILS, noisy(time_us))
    assert verdict(tmp_path) == ("straggler", [6])


@pytest.mark.parametrize(
    ("time_us", "expected"),
    [
        (lambda rank, group, step: 3000, ("none", [])),
        (lambda rank, group, step: 3000 + 9000 * (step % 4 != rank % 4), ("none", [])),
        (
            lambda rank, group, step: 3000 + 10**6 * (step == 5 and 2 in group and rank != 2),
            ("none", []),
        ),
        (lambda rank, group, step: 3000 if group in HOSTS else 30_000, ("none", [])),
        (lambda rank, group, step: 30_000 if group == (2, 6) else 3000, ("network", [2, 6])),
        (
            lambda rank, group, step: 3000 * 10 ** (group == (3, 7) and step > 12),
            ("network", [3, 7]),
        ),
        (
            lambda rank, group, step: 3000 * 3000 ** (group == (0, 4) and step == 9),
            ("network", [0, 4]),
        ),
    ],
    ids=["even", "late in turn", "late once", "all rails slow", "slow", "turns slow", "flaps"],
)
def test_a_slow_link_is_slow_for_both_ends(jobs, verdict, tmp_path, time_us, expected):
    jobs.write_inspector(tmp_path, HOSTS + RAILS, noisy(time_us))
    assert verdict(tmp_path) == expected


def test_retries_without_a_port_event_name_both_ends(sample, explain, tmp_path):
    lines = (sample(15) / "slurm-9917.out").read_text().splitlines(keepends=True)
    kept = [line for line in lines if "async event" not in line and "40933" not in line]
    (tmp_path / "job.out").write_text("".join(kept))
    diagnosis = explain(tmp_path)["diagnosis"]
    assert (diagnosis["kind"], diagnosis["ranks"]) == ("network", [5, 6])


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("node1.dmesg", "[8.4] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", [6]),
        ("syslog", "Mar 9 10:15:00 node0 kernel: NVRM: Xid (0000:2b:00): 48, pid=5, DBE", [1]),
        ("node1/kernel.log", "Memory cgroup out of memory: Killed process 103 (python)", [7]),
        ("err", "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", [3]),
        ("node1.dmesg", "NVRM: Xid (PCI:0000:3b:00): 63, pid=102, Row Remapper", []),
    ],
)
def test_a_line_that_tells_of_a_death_finds_its_rank(jobs, verdict, tmp_path, name, line, expected):
    jobs.write_logs(jobs.run(jobs.training(1, 8, 1)), tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(line)
    assert verdict(tmp_path) == ("missing_rank" if expected else "none", expected)


RAS_TEXT = """NCCL version 2.26.2 compiled with CUDA 12.8

Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          4            1          8        8

Communicators... (0.00s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         2         4         8         8   RUNNING  MISMATCH

Errors
======

Warnings
========

#0-0 (00c41d7e55a90b12) MISMATCH
  Communicator ranks have different AllReduce operation counts
  7 ranks have launched up to operation {0}
  Rank 5 has launched up to operation {1} -- GPU 1 managed by process 4411 on node 10.0.0.2
"""


def test_ras_text_names_the_laggard_unless_it_moves(explain, verdict, tmp_path):
    (tmp_path / "first.txt").write_text(RAS_TEXT.format(912, 911))
    result = explain(tmp_path)
    [culprit] = result["diagnosis"]["culprits"]
    assert (result["world_size"], culprit["rank"], culprit["host"]) == (8, 5, "10.0.0.2")
    (tmp_path / "second.txt").write_text(RAS_TEXT.format(980, 979))
    assert verdict(tmp_path) == ("none", [])


def test_ras_json_follows_waits_and_names_the_silent(verdict, tmp_path):
    def communicator(name, counts, silent=()):
        members = [
            {"rank": place, "host": f"10.0.0.{rank // 2}", "pid": rank % 2, "nvml_dev": rank % 2}
            | {"collective_counts": {"AllReduce": count}}
            for place, (rank, count) in enumerate(counts.items())
        ]
        missing = [member for member in members if member["rank"] in silent]
        present = [member for member in members if member not in missing]
        return {"hash": name, "size": len(counts), "ranks": present, "missing_ranks": missing}

    world, pair = {0: 9, 1: 9, 2: 8, 3: 8}, {2: 5, 3: 4}
    report = tmp_path / "ras.json"
    report.write_text(
        json.dumps({"communicators": [communicator("a", world), communicator("b", pair)]})
    )
    assert verdict(report) == ("missing_rank", [3])
    report.write_text(json.dumps({"communicators": [communicator("a", world, silent=[1])]}))
    assert verdict(report) == ("missing_rank", [1])


PLACES = {
    "w": "all_reduce (torch/distributed/distributed_c10d.py:2810)",
    "r": "get_rank (torch/distributed/distributed_c10d.py:2310)",
    "s": "synchronize (torch/cuda/__init__.py:1040)",
    "a": "load_batch (data.py:88)",
    "b": "load_batch (data.py:89)",
}


def write_stacks(folder, places):
    """py-spy's text for each rank, from a letter of PLACES."""
    folder.mkdir(exist_ok=True)
    for rank, place in enumerate(places):
        (folder / f"rank{rank}.txt").write_text(
            f"Process {4410 + rank}: python train.py\nPython v3.11.9 (/usr/bin/python3.11)\n\n"
            f'Thread 9{rank} (idle): "Thread-1"\n    wait (threading.py:{rank + 1})\n'
            f'Thread {4410 + rank} (idle): "MainThread"\n'
            f"    {PLACES[place]}\n    <module> (train.py:140)\n"
        )


def test_the_odd_stack_among_py_spys_text(verdict, tmp_path):
    write_stacks(tmp_path, "waww")
    assert verdict(tmp_path) == ("missing_rank", [1])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("wawa", "aaww", ("none", [])),
        ("waww", "aaww", ("none", [])),  # Rank 0 got through, so rank 1 had joined.
        ("waww", "wbww", ("missing_rank", [1])),
        ("wrww", "waww", ("missing_rank", [1])),
        ("ssss", "sass", ("missing_rank", [1])),  # It waited only for its own GPU.
    ],
)
def test_a_job_moves_if_a_rank_passes_a_collective(verdict, tmp_path, first, second, expected):
    write_stacks(tmp_path / "look0", first)
    write_stacks(tmp_path / "look1", second)
    assert verdict(tmp_path) == expected


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    job = [sys.executable, Path(__file__).with_name("gloo_job.py"), folder]
    subprocess.run([*job, "healthy", "hung", "mismatched", "slow"], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("files", ["dumps", "traces", "."])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("healthy", "none"),
        ("hung", "missing_rank"),
        ("mismatched", "mismatch"),
        ("slow", "straggler"),
    ],
)
def test_a_real_gloo_job(gloo, verdict, fault, kind, files):
    assert verdict(gloo / fault / files) == (kind, [2] * (kind != "none"))


@pytest.mark.parametrize("files", ["dumps", "traces"])
@pytest.mark.parametrize(("fault", "expected"), [("healthy", []), ("hung", [2])])
def test_a_real_gloo_rank_that_saved_nothing(gloo, verdict, fault, expected, files):
    others = [file for file in (gloo / fault / files).iterdir() if "2" not in file.name]
    assert verdict(*others) == ("missing_rank" if expected else "none", expected)
