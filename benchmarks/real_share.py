"""`make gpu-test`, for `gpupath share`: what only a real GPU can confirm.

In each of PyTorch's allocators, two programs at 60% of the GPU use cuBLAS, cuDNN, Triton and a
graph through switches. It fails unless each result has the bits of a run without the library. It
also gives a switch's time beside two plain copies, and the library's cost for a launch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from share import GPUPATH, TIMEOUT_S, launch_overhead, say

from gpupath.share import client
from gpupath.share.emulation import emulated_environment, prepare_pytorch
from gpupath.share.settings import Settings, daemon_folder
from gpupath.units import parse_bytes

WORKLOAD = [sys.executable, str(Path(__file__).with_name("share_workload.py"))]
ALLOCATORS = {
    "plain": "expandable_segments:False",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
SHARE, SWITCHES = "0.6", 6


def take_turns(prefix, plain, allocator, scratch):
    """The switches, and whether every result was right."""
    choice, stop = {"PYTORCH_CUDA_ALLOC_CONF": allocator}, scratch / "stop"
    stop.touch()
    command = [*WORKLOAD, SHARE, stop]
    right = subprocess.check_output(command, env=plain | choice, text=True, timeout=TIMEOUT_S)
    stop.unlink()
    outputs = [scratch / name for name in ("first", "second")]
    programs = []
    try:
        for path in outputs:
            with path.open("w") as output:
                programs.append(
                    subprocess.Popen([*prefix, *command], env=os.environ | choice, stdout=output)
                )
        deadline, first = time.monotonic() + TIMEOUT_S, None
        while all(program.poll() is None for program in programs):
            switches = client.look(daemon_folder()).history
            if first is None and all(path.stat().st_size for path in outputs):
                first = len(switches)
            if first is not None and len(switches) >= first + SWITCHES:
                stop.touch()
            if time.monotonic() > deadline:
                sys.exit(f"waited {TIMEOUT_S} s for {SWITCHES} switches")
            time.sleep(0.2)
        if not stop.exists() or any(program.wait(TIMEOUT_S) for program in programs):
            sys.exit(f"a program failed with {allocator}")
    finally:
        for program in programs:
            program.kill()
            program.wait()
        client.stop(daemon_folder())
    digests = {line for path in outputs for line in path.read_text().split()}
    return switches[0], switches[first:], digests == {right.strip()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", metavar="SIZE", help="a virtual GPU plays the real one")
    emulate = parser.parse_args().emulate
    flags = ["--emulate", emulate] if emulate else []
    prefix = [GPUPATH, "share", "run", *flags, "--slice", "1", "--"]
    result = {"figures": "emulated" if emulate else "measured"}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_RUNTIME_DIR"] = scratch
        doctor = [GPUPATH, "share", "doctor", *flags, "--json", "-"]
        if not json.loads(subprocess.check_output(doctor, timeout=TIMEOUT_S))["ok"]:
            sys.exit("gpupath share cannot run here")
        plain, names = dict(os.environ), list(ALLOCATORS)
        if emulate:
            settings = Settings(emulate=parse_bytes(emulate, "--emulate"))
            plain = emulated_environment(
                plain, settings, daemon_folder(), prepare_pytorch(WORKLOAD, None, say)
            )
            names.remove("async")  # The virtual runtime has no pools.
        rate = float(subprocess.check_output(WORKLOAD, env=plain, timeout=TIMEOUT_S))
        result["duplex_gb_per_s"] = round(rate / 1e9, 2)
        for name in names:
            say(f"taking turns with the {name} allocator")
            first, later, is_same = take_turns(prefix, plain, ALLOCATORS[name], Path(scratch))
            ratios = [s.total_s * rate / max(s.bytes_out, s.bytes_in, 1) for s in later]
            result |= {
                f"{name}_same_bits": is_same,
                f"{name}_switch_over_duplex_bound": round(statistics.median(ratios), 3),
                f"{name}_first_switch_s": round(first.total_s, 3),  # It pins the pool.
            }
        result |= {key: round(value, 4) for key, value in launch_overhead(prefix, plain).items()}
        client.stop(daemon_folder())
    print(json.dumps(result))
    wrong = [name for name in names if not result[f"{name}_same_bits"]]
    sys.exit(f"results changed with these allocators: {', '.join(wrong)}" if wrong else None)


if __name__ == "__main__":
    main()
