"""Record torch.profiler traces of a small DistributedDataParallel job on this machine, with a fault planted in it.

python examples/slow_cluster.py traces --fault loader-on-one
graphmill profile -d traces
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, Dataset

FAULTS = ["none", "loader-on-all", "loader-on-one", "moving-loader", "moving-stall"]
WIDTH, BATCH, WARM_UP = 512, 1024, 3


class Batches(Dataset):
    """Each item is a whole batch, which takes `delays[item]` seconds to read."""

    def __init__(self, delays: list[float]) -> None:
        self.delays, self.rows = delays, torch.randn(BATCH, WIDTH)

    def __len__(self) -> int:
        return len(self.delays)

    def __getitem__(self, item: int) -> torch.Tensor:
        if self.delays[item]:
            time.sleep(self.delays[item])
        return self.rows.clone()


def victims(args: argparse.Namespace) -> list[list[int]]:
    """For each step, the ranks that the fault strikes."""
    draws, steps = random.Random(args.seed), WARM_UP + args.steps
    if args.fault.startswith("moving"):
        return [[rank] for _ in range(steps) for rank in draws.sample(range(args.ranks), args.ranks)][:steps]
    return [{"none": [], "loader-on-all": [*range(args.ranks)], "loader-on-one": [args.ranks - 1]}[args.fault]] * steps


def train(rank: int, args: argparse.Namespace, rendezvous: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=args.ranks)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 1)
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    delays = [args.delay * (rank in struck) for struck in victims(args)]
    batches = Batches(delays if "loader" in args.fault else [0] * len(delays))
    own_loader = (batches[item] for item in range(len(batches)))  # It leaves no events in the trace.
    loader = own_loader if args.own_loader else DataLoader(batches, batch_size=None, num_workers=args.workers)
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=WARM_UP - 1, warmup=1, active=args.steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(args.out / f"rank{rank}.json.gz")),
    ) as profiler:
        for rows, delay in zip(loader, delays, strict=True):
            loss = model(rows).square().mean()
            if delay and args.fault == "moving-stall":
                time.sleep(delay)  # as a garbage collection would
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            profiler.step()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the traces")
    parser.add_argument("--fault", choices=FAULTS, default="none")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12, help="that are recorded")
    parser.add_argument("--delay", type=float, default=0.1, help="the fault's seconds in a step")
    parser.add_argument("--workers", type=int, default=0, help="of the DataLoader")
    parser.add_argument("--own-loader", action="store_true", help="a generator in place of the DataLoader")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        torch.multiprocessing.start_processes(train, (args, rendezvous), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
