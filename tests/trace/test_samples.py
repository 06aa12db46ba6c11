"""Cases with known answers: as they are, as people save them, and several kinds together."""

import codecs
import gzip
import json
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

import gpupath

CASES = sorted((Path(__file__).parent / "samples").glob("[01]*"))[:17]
LOGS = [case for case in CASES if int(case.name[:2]) not in (11, 12, 14, 17)]


def within(result, expected):
    if isinstance(expected, dict):
        return {key: within(result.get(key), value) for key, value in expected.items()}
    return result


def check(result, case):
    expected = json.loads((case / "expected.json").read_text())
    assert within(result, expected) == expected


def prefixed(prefix):
    return lambda text: re.sub(rb"(?m)^(?=.)", prefix, text)


REWRITES = {
    "crlf": lambda text: re.sub(rb"\r?\n", b"\r\n", text),
    "cr": lambda text: re.sub(rb"\r?\n", b"\r", text),
    "bom": lambda text: codecs.BOM_UTF8 + text,
    "blank lines": lambda text: text.replace(b"\n", b"\n\n"),
    "title": lambda text: b'$ cat job.log\n{"lr": 0.1}\n\n' + text,
    "binary": lambda text: b"\x00\xff\xfe" * 50 + b"\n" + text.replace(b"\n", b"\n\xc3\x00\n", 9),
    "kubernetes": prefixed(b"2026-03-09T10:15:00.123456789Z stdout F "),
    "srun": prefixed(b" 12: "),
    "tee": prefixed(b"[rank1]:"),
    "mpirun": prefixed(b"[1,0]<stdout>:"),
    "colours": prefixed(b"\x1b[36m(Worker pid=9, ip=10.0.0.1)\x1b[0m "),
    "progress bar": prefixed(b"\r 40%|####  | 4/10 [00:04<00:06, 1.0it/s]"),
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_gives_its_answer(explain, case):
    result = explain(case / "input")
    check(result, case)
    for evidence in result["diagnosis"]["evidence"]:
        if evidence["line"]:
            line = Path(evidence["file"]).read_bytes().decode().split("\n")[evidence["line"] - 1]
            assert evidence["text"] in line
    assert bool(result["diagnosis"]["evidence"]) == (result["diagnosis"]["kind"] != "none")


@pytest.mark.parametrize("rewrite", REWRITES)
def test_logs_saved_another_way_give_the_same_answers(explain, tmp_path, rewrite):
    for case in LOGS:
        (folder := tmp_path / case.name).mkdir()
        for file in (case / "input").iterdir():
            (folder / file.name).write_bytes(REWRITES[rewrite](file.read_bytes()))
        check(explain(folder), case)


@pytest.mark.parametrize("rewrite", ["crlf", "bom", "blank lines", "title", "gzip"])
@pytest.mark.parametrize("case", [CASES[11], CASES[13]], ids=["dumps", "traces"])
def test_json_saved_another_way_gives_the_same_answers(explain, tmp_path, case, rewrite):
    for file in (case / "input").iterdir():
        text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        text = json.dumps(json.loads(text), indent=1, sort_keys=True).encode()
        (tmp_path / file.name).write_bytes(REWRITES[rewrite](text))
    check(explain(tmp_path), case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_archives_and_copies_count_nothing_twice(explain, tmp_path, case):
    with tarfile.open(tmp_path / "job.tgz", "w:gz") as tar:
        tar.add(case / "input", "job")
    with zipfile.ZipFile(tmp_path / "job.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (case / "input").iterdir():
            archive.write(file, file.name)
    check(explain(tmp_path / "job.tgz"), case)
    check(explain(tmp_path / "job.zip"), case)
    check(explain(tmp_path, case / "input"), case)


@pytest.mark.parametrize("number", [1, 4, 5, 8])
def test_a_log_in_two_parts_is_one_log(explain, sample, tmp_path, number):
    for file in sample(number).iterdir():
        lines = file.read_bytes().splitlines(keepends=True)
        (tmp_path / f"{file.name}.1").write_bytes(b"".join(lines[:-20]))
        (tmp_path / file.name).write_bytes(b"".join(lines[-20:]))
    assert explain(tmp_path)["ops"] == explain(sample(number))["ops"]


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 8])
def test_a_lost_record_is_no_fault(explain, sample, tmp_path, number):
    whole = explain(sample(number))
    shutil.copytree(sample(number), tmp_path, dirs_exist_ok=True)
    file = sorted(tmp_path.iterdir())[-1]
    lines = file.read_bytes().splitlines(keepends=True)
    for lost in [index for index, line in enumerate(lines) if b"opCount" in line][::5]:
        file.write_bytes(b"".join(lines[:lost] + lines[lost + 1 :]))
        result = explain(tmp_path)
        assert (result["diagnosis"]["kind"], result["ops"]) == ("none", whole["ops"])


def test_a_log_without_its_start_says_what_it_inferred(explain, sample, tmp_path):
    lines = (sample(1) / "train.log").read_text().splitlines(keepends=True)
    (tmp_path / "calls.log").write_text("".join(line for line in lines if "opCount" in line))
    result = explain(tmp_path)
    assert (result["world_size"], result["ops"]) == (4, explain(sample(1))["ops"])
    assert result["pair_summary"]["assumed_share"] == 1
    assert "inferred" in result["warnings"][0]


@pytest.mark.parametrize("number", [2, 14, 16, 17])
def test_a_rank_without_a_file_is_stated_and_not_blamed(explain, sample, tmp_path, number):
    shutil.copytree(sample(number), tmp_path, dirs_exist_ok=True)
    names = {2: "*14007*", 14: "hosta_4103*", 16: "rail2-pid7303*", 17: "*_3"}
    next(tmp_path.glob(names[number])).unlink()
    result, whole = explain(tmp_path), explain(sample(number))
    assert result["missing_ranks"] == [whole["world_size"] - 1]
    assert result["diagnosis"]["ranks"] == whole["diagnosis"]["ranks"]
    assert result["ops"] == whole["ops"]


@pytest.mark.parametrize("name", ["lock_gil_1st", "gpu_error_2nd"])
def test_real_dumps_name_the_ranks_that_were_made_to_fail(public, verdict, name):
    assert verdict(public / "flight-recorder" / name) == ("missing_rank", [9, 14])


def test_real_traces(public, explain):
    ddp = explain(public / "kineto" / "ddp_2rank_rank0.json.gz")
    assert ddp["ops"] == {
        "all_reduce": {"count": 15, "bytes": 306684384},
        "broadcast": {"count": 6, "bytes": 638712},
    }
    assert sum(timing["count"] for timing in ddp["timings"]) == 21
    old = explain(public / "kineto" / "old_128rank")
    assert (old["world_size"], old["diagnosis"]["kind"], old["pairs"]) == (128, "none", [])
    assert old["ops"]["all_reduce"] == {"count": 4, "bytes": 314195708}
    assert old["ops"]["all_gather"] == {"count": 2, "bytes": None}
    unnumbered = explain(public / "kineto" / "no_distributed_info.json.gz")
    assert (unnumbered["world_size"], unnumbered["ops"]["all_to_all"]["count"]) == (None, 6)
    with pytest.raises(gpupath.InputError, match="no communication events"):
        explain(public / "kineto" / "no_communication.json.gz")


def test_a_real_log_with_a_table_in_it(public, explain):
    result = explain(public / "nccl-log")
    assert result["ops"] == {"all_reduce": {"count": 495, "bytes": 772716625920}}
    assert [pair["bytes"] for pair in result["pairs"]] == [772716625920] * 2
    [table] = result["benchmarks"]
    assert (len(table["rows"]), table["average_busbw_gb_per_s"]) == (11, 178.078)


@pytest.mark.parametrize(
    ("name", "time_us", "busbw", "in_place", "average"),
    [
        ("allreduce", 63896, 235.26, 235.03, 68.4048),
        ("allgather", 33646, 223.39, 230.07, 58.2651),
        ("alltoall", 33508, 224.31, 226.16, 58.6481),
        ("broadcast", 36896, 232.81, 234.70, 64.8653),
    ],
)
def test_real_tables(public, explain, name, time_us, busbw, in_place, average):
    [table] = explain(public / "nccl-tests" / f"nccl_{name}.log", cluster="dgx-a100")["benchmarks"]
    assert (table["ranks"], len(table["rows"]), table["average_busbw_gb_per_s"]) == (8, 34, average)
    assert all(row["time_s"] > 1e-6 for row in table["rows"])
    last = table["rows"][-1]
    assert (last["busbw_gb_per_s"], last["in_place_busbw_gb_per_s"]) == (busbw, in_place)
    assert last["time_s"] == pytest.approx(time_us / 1e6)
    assert last["expected_s"] == pytest.approx(last["time_s"], rel=0.15)
