"""A small model of a job that hangs, and the files that each producer would write of it.

It shares no code with the readers. A rank's GPU runs its calls in order, and its host runs ahead.
"""

import json
import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

HOST_GPUS = 4
NCCL_NAMES = {"all_reduce": "AllReduce", "all_gather": "AllGather", "send": "Send", "recv": "Recv"}


@dataclass(frozen=True)
class Call:
    group: tuple
    op: str
    count: int
    peer: int = 0  # A global rank.


@dataclass
class Job:
    size: int
    groups: list
    programs: list
    done: list = field(default_factory=list)  # How many calls each rank's GPU got through.
    made: list = field(default_factory=list)  # How many its host made.

    def name(self, group):
        return str(self.groups.index(group))

    def calls(self, rank):
        """Each call that it made, with its number in its group and whether it ended."""
        collectives, messages = Counter(), Counter()
        for index, call in enumerate(self.programs[rank][: self.made[rank]]):
            counter = messages if call.op in ("send", "recv") else collectives
            counter[call.group] += 1
            yield call, collectives[call.group], messages[call.group], index < self.done[rank]


def training(tp, dp, pp, steps=4):
    size = tp * dp * pp
    world = tuple(range(size))
    programs, groups = [], {world: None}
    for rank in world:
        stage, inner = divmod(rank, tp * dp)
        tensor = tuple(range(rank - rank % tp, rank - rank % tp + tp))
        data = tuple(range(stage * tp * dp + rank % tp, (stage + 1) * tp * dp, tp))
        pipeline = tuple(range(inner, size, tp * dp))
        step = [Call(pipeline, "recv", 512, rank - tp * dp)] * (stage > 0)
        step += [Call(tensor, "all_reduce", 4096), Call(tensor, "all_gather", 256)] * (tp > 1)
        step += [Call(pipeline, "send", 512, rank + tp * dp)] * (stage < pp - 1)
        step += [Call(data, "all_reduce", 1 << 20)] * (dp > 1)
        programs.append([*step, Call(world, "all_reduce", 1)] * steps)
        groups |= dict.fromkeys(call.group for call in step)
    return Job(size, list(groups), programs)


def run(job, *, stop=None, alter=None, run_ahead=0):
    """`stop` is a rank and the call that it never makes; `alter`, one whose size it changes."""
    programs = [list(program) for program in job.programs]
    if alter:
        programs[alter[0]][alter[1]] = replace(programs[alter[0]][alter[1]], count=777)
    if stop:
        del programs[stop[0]][stop[1] :]
    done = [0] * job.size

    def head(rank):
        return programs[rank][done[rank]] if done[rank] < len(programs[rank]) else None

    while True:
        for rank in range(job.size):
            if not (call := head(rank)) or call.op == "recv":
                continue
            wanted = dict.fromkeys(call.group, call)
            if call.op == "send":
                wanted = {rank: call, call.peer: replace(call, op="recv", peer=rank)}
            if all(head(member) == own for member, own in wanted.items()):
                done = [count + (member in wanted) for member, count in enumerate(done)]
                break
        else:
            made = [min(d + 1 + run_ahead, len(p)) for d, p in zip(done, programs, strict=True)]
            return replace(job, programs=programs, done=done, made=made)


def write_dumps(job, folder, *, as_json=False, only_unfinished=False, without=()):
    for rank in set(range(job.size)) - set(without):
        entries = []
        for call, number, message, is_done in job.calls(rank):
            here, there = (
                call.group.index(rank),
                call.peer in call.group and call.group.index(call.peer),
            )
            names = {"send": f"send {here}->{there}", "recv": f"recv {here}<-{there}"}
            outputs = call.count * (len(call.group) if call.op == "all_gather" else 1)
            entry = {
                "process_group": (job.name(call.group), "undefined"),
                "collective_seq_id": number,
                "p2p_seq_id": message,
                "profiling_name": f"nccl:{names.get(call.op, call.op)}",
                "input_sizes": [[call.count]],
                "output_sizes": [[outputs]],
                "input_dtypes": ["Float"],
                "output_dtypes": ["Float"],
                "state": "completed" if is_done else "scheduled",
            }
            entries += [entry] * (not (is_done and only_unfinished))
        config = {job.name(g): {"desc": "", "ranks": str(list(g))} for g in job.groups if rank in g}
        dump = {"version": "2.10", "pg_config": config, "entries": entries}
        content = json.dumps(dump).encode() if as_json else pickle.dumps(dump, 2 + rank % 4)
        (folder / f"trace_rank_{rank}").write_bytes(content)


def log_lines(job, rank, version):
    head = f"node{rank // HOST_GPUS}:{100 + rank % HOST_GPUS}:7 [{rank % HOST_GPUS}] NCCL INFO "
    own = [group for group in job.groups if rank in group]
    for index, group in enumerate(own):
        place, gpu = group.index(rank), rank % HOST_GPUS
        core = (
            f"comm 0x{index + 1}0 rank {place} nranks {len(group)} cudaDev {gpu} busId "
            f"{gpu + 1}b000"
        )
        if version == "2.14":
            yield f"{head}{core} - Init COMPLETE"
        elif version == "2.19" or not index:
            yield f"{head}{core} commId 0xab{job.name(group)} - Init START"
            yield f"{head}{core} commId 0xab{job.name(group)} - Init COMPLETE"
        else:
            split = f"ncclCommSplit {core} parent 0x10 color {job.name(group)} key {place}"
            yield f"{head}{split}- Init START"
            yield f"{head}{split} - Init COMPLETE"
    for call, *_ in job.calls(rank):
        root = call.group.index(call.peer) if call.op in ("send", "recv") else 0
        yield (
            f"{head}{NCCL_NAMES[call.op]}: opCount 0 sendbuff (nil) recvbuff 0x7f count "
            f"{call.count} "
            f"datatype 7 op 0 root {root} comm 0x{own.index(call.group) + 1}0 "
            f"[nranks={len(call.group)}] stream 0x5"
        )


def write_logs(job, folder, version="2.19"):
    for rank in range(job.size):
        (folder / f"nccl.{rank}.log").write_text("\n".join(log_lines(job, rank, version)) + "\n")


def write_timeouts(job, folder):
    lines = []
    for rank in range(job.size):
        for call, number, message, is_done in job.calls(rank):
            if is_done:
                continue
            place, name = call.group.index(rank), job.name(call.group)
            number = message if call.op in ("send", "recv") else number
            outputs = call.count * (len(call.group) if call.op == "all_gather" else 1)
            head = f"[rank{rank}]:[E309 10:25:12.1 ProcessGroupNCCL.cpp:632] "
            lines += [
                f"{head}[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL("
                f"SeqNum={number}, OpType={call.op.replace('_', '').upper()}, "
                f"NumelIn={call.count}, "
                f"NumelOut={outputs}, Timeout(ms)=600000) ran for 600001 milliseconds",
                f"{head}[PG ID {name} PG GUID {name}({'undefined' if int(name) else 'default_pg'}) "
                f"Rank {place}]  failure detected by watchdog at work sequence id: {number} "
                f"PG status: "
                f"last enqueued work: {number}, last completed work: {number - 1}",
            ]
            break
    (folder / "stderr.txt").write_text("\n".join(lines) + "\n")


def traffic(job):
    """`ops`, and `pairs` on rings in the order of ranks."""
    ops, pairs = defaultdict(lambda: {"count": 0, "bytes": 0}), Counter()
    for rank, program in enumerate(job.programs):
        for call in program:
            ranks = len(call.group)
            size = 4 * call.count * (ranks if call.op == "all_gather" else 1)
            if call.op == "send":
                pairs[rank, call.peer] += size
            elif call.op != "recv":
                laps = 2 if call.op == "all_reduce" else 1
                after = call.group[(call.group.index(rank) + 1) % ranks]
                pairs[rank, after] += laps * size * (ranks - 1) / ranks
            if call.op == "send" or (call.op != "recv" and rank == call.group[0]):
                total = ops["send_recv" if call.op == "send" else call.op]
                total["count"], total["bytes"] = total["count"] + 1, total["bytes"] + size
    return dict(ops), [
        {"src": a, "dst": b, "bytes": round(n)} for (a, b), n in sorted(pairs.items())
    ]


def write_inspector(folder, groups, time_us, steps=20, period_us=100_000):
    """`time_us(rank, group, step)` is an all-reduce's time, waiting included."""
    size = 1 + max(map(max, groups))
    lines = defaultdict(list)
    for index, group in enumerate([tuple(range(size)), *groups]):
        for place, rank in enumerate(group):
            for step in range(steps if index else 1):
                took_us = time_us(rank, group, step) if index else 100
                record = {
                    "header": {"id": hex(index), "rank": place, "n_ranks": len(group)},
                    "metadata": {
                        "hostname": f"node{rank // HOST_GPUS}",
                        "pid": rank % HOST_GPUS,
                        "dump_timestamp_us": 10**15 + step * period_us + index % 7 * 5000,
                    },
                    "coll_perf": {
                        "coll": "AllReduce",
                        "coll_sn": step,
                        "coll_msg_size_bytes": 1 << 26 if index else 4,
                        "coll_exec_time_us": took_us,
                    },
                }
                lines[rank // 64].append(json.dumps(record))
    for part, own in lines.items():
        (folder / f"inspector{part}.log").write_text("\n".join(own) + "\n")
