"""The real daemon, which kills itself or a program at one step of a switch.

A step is a round of planning in which a switch is under way and some order changes. The file
`contract` holds the target and the step. It is replaced by `deed`, which says what came of it.
"""

import json
import os
import signal
import sys
from pathlib import Path

import msgspec

from gpupath.share.daemon import Daemon
from gpupath.share.settings import Settings
from gpupath.share.start import take_folder

folder = Path(sys.argv[1])
assert take_folder(folder)
daemon = Daemon(folder, msgspec.json.decode(sys.argv[2], type=Settings))
director, plan = daemon.director, daemon.director.plan
contract, steps, roles = None, 0, {}


def close(outcome):
    global contract
    contract = None
    (folder / "contract").write_text(json.dumps(outcome))
    (folder / "contract").rename(folder / "deed")


def plan_and_strike(now):
    global contract, steps, roles
    was_switching = director.history.is_switching
    parts = plan(now)
    if director.history.is_switching and not was_switching and (folder / "contract").exists():
        contract, steps = json.loads((folder / "contract").read_text()), 0
        roles = {"daemon": os.getpid()}
    if contract and not director.history.is_switching:
        close(None)
    if contract and any(part.order != part.program.order for part in parts):
        for part in parts:
            role = "victim" if part.is_leaving else "incomer" if part.is_admitted else "bystander"
            roles.setdefault(role, part.program.pid)
        target, step = contract
        if steps == step:
            close(pid := roles.get(target, os.getpid()))
            os.kill(pid, signal.SIGKILL)
        steps += 1
    return parts


director.plan = plan_and_strike
daemon.serve()
