"""Train MetaKANs and their baselines in the same way, and keep their sum as one ordinary KAN."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.table.kan.curves import input_curves
from raykiln.kinds.table.kan.kind import KanJob
from raykiln.kinds.table.kan.layers import Kan, summed
from raykiln.kinds.table.linear_start import Centred, LinearStart, in_batches, shares_of, two_layers

_MOST_JITTER, _JITTER_BY_SMOOTHING = 0.04, 0.4


class KanModel(sdk.TableModel):
    def build(self, hidden: list[int], grid: int) -> nn.Module:
        features, outputs = len(self.preprocessor.features), self.preprocessor.outputs
        return nn.ModuleDict({"start": LinearStart(features, outputs), "kan": Kan([features, *hidden, outputs], grid)})

    def forward(self, x: Tensor) -> Tensor:
        squeezed, linear = self.network["start"](x, alone=not self.shape["hidden"])
        return linear + self.network["kan"](squeezed)

    @classmethod
    def of(cls, data: sdk.Splits, start: LinearStart, grid: int, members: Sequence[tuple[Any, float]]) -> "KanModel":
        """Without members, it is the linear model."""
        edges = summed(*zip(*members, strict=True)) if members else []
        model = cls(data.preprocessor, hidden=[len(each) for each in edges[:-1]], grid=grid)
        model.network["start"] = start
        for layer, weight in zip(model.network["kan"].layers, edges, strict=False):
            layer.load_state_dict({"weight": weight})
        return model


def losses(outputs: Tensor, y: Tensor) -> Tensor:
    if y.is_floating_point():
        return (outputs - y).square().mean(1)
    return nn.functional.cross_entropy(outputs, y, reduction="none")


def train(job: KanJob, rows: Sequence[Tensor], val: Sequence[Tensor], item: tuple[str, float]) -> sdk.Fitted[Any]:
    (family, smoothing), (count, features), outputs = item, rows[0].shape, rows[1].shape[1]
    network: nn.Module
    options: dict[str, Any]
    if family == "mlp":  # It has no curves to smooth, so its weights decay instead. It does best at a higher rate.
        network = nn.Sequential(Centred(rows[0]), two_layers(features, 2 * job.hidden[0], outputs))
        options = {"lr": 2 * job.lr, "weight_decay": smoothing}
    else:
        network = kan = Kan([features, *job.hidden, outputs], job.grid, job.code if family == "own" else None)
        kan.centre_flags(rows[0])
        options = {"optimizer": lambda _: torch.optim.AdamW(kan.rates(job.lr), weight_decay=1e-4)}
    jitter = min(_MOST_JITTER, _JITTER_BY_SMOOTHING * smoothing)

    def loss(network: nn.Module, x: Tensor, linear: Tensor, y: Tensor) -> Tensor:
        if not network.training:
            return losses(linear + network(x), y).mean()
        # Drawn on the CPU, so that a GPU trains alike. Flags are at -1 and 1, and stay there.
        x = x + jitter * torch.randn(x.shape).to(x.device) * (x.abs() < 1)
        penalty = smoothing / count * network.roughness() if isinstance(network, Kan) else 0
        return losses(linear + network(x), y).mean() + penalty

    return sdk.fit(network, rows, val, loss=loss, **job.training(count) | options)


@sdk.on_workers
def run(attempt: sdk.Attempt[KanJob], journal: sdk.Journal) -> dict[str, Any]:
    job, data = attempt.job, attempt.data
    start = LinearStart.fit(data)
    rows, val = start.rows(data.train), start.rows(data.val)
    families, smoothings = ["own", "mlp", *["kan"] * bool(job.code)], job.smoothing * job.repeats
    items = [(family, each) for family in families for each in smoothings]
    fits = sdk.map(functools.partial(train, job, rows, val), items)

    members, sizes = {}, {}
    for family in families:
        networks = [fitted.model for (name, _), fitted in zip(items, fits, strict=True) if name == family]
        shares = shares_of(
            [in_batches(each, val[0]) for each in networks], lambda found: losses(val[1] + found, val[2])
        )
        members[family] = [(network, share) for network, share in zip(networks, shares, strict=True) if share]
        sizes[family] = {"parameters": sum(each.numel() for each in networks[0].parameters())}
    for number, fitted in enumerate(fits[: len(smoothings)], start=1):
        fitted.log(journal, f"network-{number}")

    def scores(family: str) -> dict[str, Any]:
        def outputs(x: Any) -> Any:
            squeezed, found = start(torch.tensor(x, dtype=torch.float32), alone=not members[family])
            found = found + sum(share * in_batches(network, squeezed) for network, share in members[family])
            return (found.double().softmax(1) if data.preprocessor.classes else found).numpy()

        return data.scores(outputs) | sizes[family]

    model = KanModel.of(data, start, job.grid, members["own"])
    model.save(sdk.model_folder(attempt.folder))
    attempt.folder.artifacts.write_json("curves.json", input_curves(model, data.train.frame))
    baselines = sdk.table_baselines(data) | {family: scores(family) for family in families[1:]}
    return data.scores(model.outputs) | sizes["own"] | {"networks": len(members["own"]), "baselines": baselines}
