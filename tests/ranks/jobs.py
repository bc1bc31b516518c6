"""Work for real ranks to do. What one of them asserts wrongly ends the job, and so fails the test."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from graphmill.runtime.ranks import run_job, unix_sockets
from graphmill.support.errors import InputError, RankFailed

ABORTED = []  # NCCL's groups


@dataclass
class Request:
    what: str
    rank: int = 0


def collectives(ranks, _):
    rank, size = ranks.rank, ranks.size
    values = np.float32([1, rank])
    ranks.all_reduce(values)
    assert values.tolist() == [size, sum(range(size))]
    assert ranks.broadcast_json({"from": rank, "é": [None]}, source=size - 1) == {"from": size - 1, "é": [None]}
    arrays = {"table": np.arange(6.0).reshape(2, 3).T, "none": np.zeros((0, 2), np.uint16), "one": np.array(True)}
    for name, array in ranks.broadcast_arrays(None if rank else arrays).items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays
    uneven = [np.full((at, 2), at, np.uint16) for at in range(size)]
    assert [rows.tolist() for rows in ranks.all_gather(uneven[rank])] == [rows.tolist() for rows in uneven]
    assert [len(rows) for rows in ranks.gather(uneven[rank])] == [0 if rank else at for at in range(size)]
    assert ranks.all_gather_json(str(rank) * rank) == [str(at) * at for at in range(size)]
    assert np.concatenate(ranks.all_gather(np.arange(4)[ranks.local_slice(4)])).tolist() == [0, 1, 2, 3]

    def swap(channel):  # Rank a sends rank b as many rows as a * b, each of which is (a, b).
        counts = rank * np.arange(size)
        rows = np.array([(rank, to) for to in np.repeat(np.arange(size), counts)], np.int16).reshape(-1, 2)
        got, incoming = channel.all_to_all(rows, counts)
        assert got.tolist() == [[sender, rank] for sender in range(size) for _ in range(sender * rank)]
        assert channel.all_to_all(got, incoming, counts)[0].tolist() == rows.tolist()

    with ThreadPoolExecutor(1) as pool:
        background = pool.submit(swap, ranks.channel())
        swap(ranks)
        background.result()
    ranks.require_equal({"--lr": 0.1})
    return rank, size, ranks.local_size


def everything(ranks, request):
    _gradients_leave_during_the_backward_pass(ranks)
    with pytest.raises(InputError, match=r"differ in --lr: 0\.2 on rank 2, and 0\.1 on rank 0"):
        ranks.require_equal({"data": "same", "--lr": 0.2 if ranks.rank == 2 else 0.1})
    if sys.platform == "linux":
        assert _listening() == {"0100007F"}  # 127.0.0.1
    assert ranks._transport._mesh is None  # An interface was named.
    found = collectives(ranks, request)
    if sys.platform == "linux":
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=""):
            _without_gloo(ranks)
    return found


def _without_gloo(ranks):
    transport, rank = ranks._transport, ranks.rank
    with mock.patch.object(unix_sockets, "_address", (lambda _: "\0nobody") if rank == 2 else unix_sockets._address):
        transport._connect_mesh()
    assert transport._mesh is None  # One rank could not call, so all keep to Gloo.
    transport._connect_mesh()
    with mock.patch.object(transport, "_start", None):
        _gradients_leave_during_the_backward_pass(ranks)
        rows = np.arange(12_000_000, dtype=np.int32) + rank  # far more than a socket's buffer takes
        wait = ranks.start_all_reduce(sums := np.full(1000, rank))
        came = ranks.all_to_all(rows, [4_000_000] * 3)[0].reshape(3, -1)
        wait()
        ranks.all_reduce(many := np.arange(1_100_002, dtype=np.float32) * rank)
        ranks.broadcast(rows, 1)
        collectives(ranks, None)
    assert (many == 3 * np.arange(len(many))).all() and (rows == np.arange(len(rows)) + 1).all()
    assert (came == rows.reshape(3, -1)[rank] - 1 + np.arange(3)[:, None]).all() and (sums == 3).all()


def _gradients_leave_during_the_backward_pass(ranks):
    import torch

    from graphmill.strategies.gnn.gradient_exchange import GradientExchange

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(3)))
    model.unused, model.for_one = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
    x = torch.randn(ranks.size, 100)
    (model(x).square().sum() + model.for_one.sum()).backward()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    exchange, sent_before_the_first_layer = GradientExchange(model, ranks, scalars=1), []
    model[0].weight.register_hook(lambda _: sent_before_the_first_layer.append(len(exchange._sent)))
    with exchange.during_backward():
        (model(x[ranks.rank]).square().sum() + (0 if ranks.rank else model.for_one.sum())).backward()
        exchange.send_rest([2])
        assert exchange.finish() == [2 * ranks.size]
    assert sent_before_the_first_layer == [2]
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def _listening():
    sockets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def misbehave(ranks, request):
    ranks.barrier()
    if ranks.rank == request.rank:
        if request.what == "refuse":
            raise InputError("a file is missing here")
        if request.what == "stall":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGSTOP if request.what == "freeze" else signal.SIGKILL)
    ranks.all_reduce(np.zeros(1000))


def main():
    what, rank, procs, timeout = sys.argv[1:]
    try:
        run_job(misbehave, Request(what, int(rank)), procs=int(procs), timeout=float(timeout))
    except (InputError, RankFailed) as error:
        sys.exit(f"{type(error).__name__}: {error}")


def through_nccl(ranks, request):
    """NCCL as it behaves: a sum returns at once, and the GPU never gets past one that a dead rank has left."""
    import torch
    import torch.distributed as dist

    all_reduce, group, queued = dist.all_reduce, object(), []

    def queue(tensor, **options):
        if options["group"] is not group:
            return all_reduce(tensor, **options)
        queued.append(os.environ.get("NCCL_SOCKET_IFNAME"))
        assert len(queued) < 100, "the GPU's queue is full, and the host blocks inside CUDA"
        return mock.Mock()

    with (
        mock.patch.multiple(dist, all_reduce=queue, new_group=lambda **_: group),
        mock.patch.object(dist.distributed_c10d, "_abort_process_group", ABORTED.append, create=True),
        mock.patch.object(torch.cuda, "Event", lambda: mock.Mock(query=lambda: request.what == "live")),
    ):
        for step in range(90 if request.what == "live" else 1000):
            ranks.all_reduce(torch.zeros(3, device="meta"))
            if (request.what, ranks.rank, step) == ("die", request.rank, 3):
                os.kill(os.getpid(), signal.SIGKILL)
        ranks.synchronize()
    return queued[0]
