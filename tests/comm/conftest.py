import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="session")
def play(tmp_path_factory):
    """Runs each function of a script on every rank. Gives {function: [each rank's result]}."""

    def run(script, ranks, *names, env=None, python=sys.executable):
        folder = tmp_path_factory.mktemp("ranks")
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "GPUPATH_NICS": "lo", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [python, SCRIPTS / "play.py", script, str(ranks), folder, *names],
            env=os.environ | loopback | (env or {}),
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert done.returncode == 0, done.stderr
        return {**json.loads(done.stdout), "stderr": done.stderr}

    return run
