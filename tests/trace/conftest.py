import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import gpupath

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def jobs():
    spec = importlib.util.spec_from_file_location("trace_jobs", HERE / "jobs.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def sample():
    return lambda number: next((HERE / "samples").glob(f"{number:02}-*")) / "input"


@pytest.fixture(scope="session")
def explain():
    """What `trace --json` writes."""
    return lambda *paths, **flags: json.loads(msgspec.json.encode(gpupath.explain(paths, **flags)))


@pytest.fixture(scope="session")
def verdict(explain):
    def of(*paths):
        diagnosis = explain(*paths)["diagnosis"]
        return diagnosis["kind"], diagnosis["ranks"]

    return of


@pytest.fixture(scope="session")
def command():
    def run(*words):
        program = Path(sys.executable).with_name("gpupath")
        done = subprocess.run(
            [program, *map(str, words)], capture_output=True, text=True, timeout=120
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
