import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def environment():
    """Makes one of the Makefile's environments, and returns its Python."""

    def make(name):
        subprocess.run(["make", "-s", f"build/{name}/.ready"], cwd=ROOT, check=True, timeout=3600)
        return str(ROOT / "build" / name / "bin" / "python")

    return make


@pytest.fixture(scope="session")
def oldest(environment):
    """A Python with the oldest PyTorch that is supported, built for CUDA 12."""
    return environment("oldest")


@pytest.fixture(scope="session", params=["newest", pytest.param("oldest", marks=pytest.mark.full)])
def python(request):
    return request.getfixturevalue("oldest") if request.param == "oldest" else sys.executable
