"""The template's task: tell three spirals apart."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

from raykiln.torch_task import TorchTask


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()


def build(width: int = 64, samples: int = 1500) -> TorchTask:
    labels, radii = torch.arange(samples) % 3, 0.1 + torch.rand(samples)
    angles = 2 * torch.pi * labels / 3 + 4 * radii + 0.2 * torch.randn(samples)
    points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    train, val = random_split(TensorDataset(points, labels), [0.8, 0.2])
    model = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))
    return TorchTask(model=model, train=train, val=val, loss=nn.CrossEntropyLoss(), metrics={"accuracy": accuracy})
