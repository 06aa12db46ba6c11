import subprocess
import sys

import pytest

import gpupath


def test_the_command_line_starts_without_heavy_libraries():
    code = "import sys, gpupath.cli.main; print({'torch', 'polars', 'plotly'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_public_names():
    assert gpupath.__all__ == [
        *("Comparison", "Cost", "Explanation", "ImportedCluster", "InputError", "Prediction"),
        *("Sharing", "Tuning", "collective", "compare", "cost", "explain", "import_cluster"),
        *("replay", "replay_tenants", "search", "simulate", "snapshot"),
    ]
    assert all(callable(getattr(gpupath, name)) for name in gpupath.__all__)


def test_collective_as_a_function():
    [row] = gpupath.collective("all_reduce", gpus=8, size_bytes=1 << 30).rows
    assert row.time_s == pytest.approx(4001e-6, rel=0.05)  # Measured on eight H100s.
