"""One rank of eight: routers as frameworks write them, a ring, and Gloo. Prints `KEY <json>`."""

import json

import torch
import torch.distributed as dist

TOKENS, EXPERTS = 8192, 64

torch.cuda.set_device(0)
dist.init_process_group("nccl")


def show(function):
    print(function.__name__, json.dumps(function()))


def logits(tokens=TOKENS):
    return torch.empty(tokens, 32, device="cuda") @ torch.empty(32, EXPERTS, device="cuda")


def loads(chosen):
    return chosen.flatten().bincount(minlength=EXPERTS).tolist()


@show
def top_two():
    return loads(logits().softmax(-1).topk(2).indices)


@show
def top_one():
    return [loads(logits().argmax(-1)), loads(logits().softmax(-1).max(dim=1).indices)]


@show
def within_groups():
    scores = logits().sigmoid()
    groups = scores.view(TOKENS, 8, -1).topk(2).values.sum(-1).topk(4).indices
    allowed = torch.zeros(TOKENS, 8, device="cuda").scatter_(1, groups, 1).bool()
    chosen = scores.masked_fill(~allowed.repeat_interleave(8, 1), -torch.inf).topk(8).indices
    # Whatever the table's memory held before must not show through.
    torch.ones(TOKENS, EXPERTS, dtype=torch.int32, device="cuda")
    table = torch.zeros_like(scores).int().scatter(1, chosen, 1).bool()
    everyones = table.new_empty(2 * TOKENS, EXPERTS)
    dist.all_gather_into_tensor(everyones, table, group=dist.new_group([0, 1]))
    return [everyones.sum(0).tolist(), len(scores.masked_select(table))]


@show
def one_token():
    return torch.tensor(loads(logits(1).topk(8).indices)).view(4, -1).sum(1).tolist()


@show
def dispatch():
    sent = logits().topk(2).indices.flatten().bincount(minlength=EXPERTS)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    send, receive = (counts.view(8, -1).sum(1).tolist() for counts in (sent, received))
    rows = torch.empty(sum(receive), 128, device="cuda", dtype=torch.bfloat16)
    dist.all_to_all_single(rows, rows.new_empty(sum(send), 128), receive, send)
    ends = received.view(8, -1).sum(0).cumsum(0, dtype=torch.int32)
    return len(torch._grouped_mm(rows, rows.new_empty(8, 256, 128).mT, ends))


@show
def ring():
    sent, received = torch.arange(1024, device="cuda"), torch.zeros(1024, device="cuda").long()
    batch = [dist.P2POp(dist.irecv, received, 7), dist.P2POp(dist.isend, sent, 1)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return received.tolist() == sent.tolist()


@show
def gloo():
    group = dist.new_group(backend="gloo")
    everyone, total, most = [None] * 8, torch.tensor([3]), torch.tensor([2.5])
    dist.all_gather_object(everyone, "a", group)
    dist.all_reduce(total, group=group)
    dist.all_reduce(most, dist.ReduceOp.MAX, group)
    share = torch.zeros(1, dtype=torch.int64)
    dist.reduce_scatter_tensor(share, torch.arange(1, 9), group=group)
    return [everyone, total.item(), most.item(), share.item()]
