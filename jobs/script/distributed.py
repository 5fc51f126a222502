"""A plain torch.distributed script. It also runs as `torchrun --nproc-per-node 2 distributed.py`."""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import raykiln

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, ranks = dist.get_rank(), dist.get_world_size()
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))


def batch(seed, size):
    """Points, and whether each lies inside a circle."""
    points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed)).to(device)
    return points, (points.norm(dim=1) < 1.2).long()


def save(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)  # A kill never leaves half a file under the real name.


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
done, checkpoint = 0, args.checkpoints / "last.pt"
if checkpoint.exists():
    done, weights, moments = torch.load(checkpoint, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step in range(done + 1, args.steps + 1):
    points, labels = batch(step, 64)
    optimizer.zero_grad()
    cross_entropy(parallel(points[rank::ranks]), labels[rank::ranks]).backward()
    optimizer.step()
    dist.all_reduce(stopping := torch.tensor(len(stops), device=device))  # All ranks leave at the same step.
    if rank == 0 and (step % 10 == 0 or step == args.steps):
        points, labels = batch(0, 1000)
        raykiln.log({"val/loss": cross_entropy(model(points), labels)}, step=step)
    if rank == 0 and (step % 50 == 0 or stopping):
        save((step, model.state_dict(), optimizer.state_dict()), checkpoint)
    if stopping:
        break

if rank == 0:
    save(model.state_dict(), args.out / "model.pt")
dist.barrier()
dist.destroy_process_group()
