import json
import os
import subprocess
import sys
from pathlib import Path


def test_a_closed_pipe_does_not_lose_the_result(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    line = [Path(sys.executable).with_name("gpupath"), "collective", "all_reduce", "--gpus", "8"]
    subprocess.run([*line, "--json", tmp_path / "r.json"], stdout=writer, check=True, timeout=60)
    os.close(writer)
    assert json.loads((tmp_path / "r.json").read_text())
