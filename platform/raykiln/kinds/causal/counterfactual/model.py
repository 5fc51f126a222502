"""Several flows, as a model that answers "what if" for each row."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from raykiln import sdk
from raykiln.kinds.causal.counterfactual.columns import Variables
from raykiln.kinds.causal.counterfactual.flow import Flow, Layers, Whitening

_RARE_NOISE = 3.0


class CausalModel(sdk.NetworkModel):
    BATCH_ROWS = 4096

    def build(self, variables: dict[str, Any], seeds: int, layers: int, width: int, spline: bool) -> nn.Module:
        sizes = len(self.variables.modelled), len(self.variables.reader.features)
        return nn.ModuleList(
            Flow(Whitening(*sizes), Layers(*sizes, layers, width, spline=spline)) for _ in range(seeds)
        )

    @functools.cached_property
    def variables(self) -> Variables:
        return Variables.model_validate(self.shape["variables"])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(next(self.network.parameters()))

    @torch.no_grad()
    def predict(self, batch: pd.DataFrame, *, do: dict[str, Any] | None = None) -> pd.DataFrame:
        """`do` sets columns, each to one value or to the cells of another column."""
        variables, frame = self.variables, sdk.as_table(batch)
        sdk.require_columns(frame, variables.names)
        settings = {name: self._setting(frame, name, value) for name, value in sdk.flatten(do or {})}
        self._require_known_effects(list(settings))
        rows = frame[variables.names].copy()
        for name, cells in settings.items():
            rows[name] = cells
        (values, context), (new_values, new_context) = (
            map(self._tensor, variables.arrays(each)) for each in (frame, rows)
        )
        set_here = {index: new_values[:, index] for index, name in enumerate(variables.modelled) if name in settings}
        answers = (flow.counterfactual(values, context, new_context, set_here) for flow in self.network)
        found, noise = (torch.stack(each).cpu().numpy() for each in zip(*answers, strict=True))
        changes = found - found[0]  # So that a column on which they agree keeps its exact value.
        rows[variables.modelled] = found[0] + changes.mean(0)
        for name, spread in zip(variables.modelled, changes.std(0, ddof=1).T, strict=True):
            rows[f"disagreement_{name}"] = spread
        rare = (np.abs(noise.mean(0)[:, list(set_here)]) > _RARE_NOISE).any(1)
        return rows.assign(
            extrapolates=rare | variables.are_unlike_training(rows) | variables.are_unlike_training(frame)
        )

    def _setting(self, frame: pd.DataFrame, name: str, value: Any) -> Any:
        variables, key = self.variables, f"do.{name}"
        if name not in (known := [*variables.reader.inputs, *variables.modelled]):
            raise sdk.InputError.at(key, f"the model has no column {name!r}. {sdk.suggest(name, known)}")
        column: Any = next((each for each in variables.reader.input_columns if each.name == name), None)
        if column and column.type == "category" and column.codes(pd.DataFrame({name: [value]}))[0] >= 0:
            return value
        if isinstance(value, str) and value in frame:
            return sdk.numbers(frame, [value])[:, 0] if name in variables.ranges else frame[value]
        if column and column.type == "category":
            raise sdk.InputError.at(
                key, f"{value!r} is none of its categories. {sdk.suggest(str(value), column.categories)}"
            )
        if name in variables.ranges and not (isinstance(value, int | float) and math.isfinite(value)):
            raise sdk.InputError.at(
                key, f"is {value!r}. Give a number, or the name of a column that has one for each row."
            )
        return value

    def _require_known_effects(self, names: list[str]) -> None:
        variables = self.variables
        order = [name for name in (*variables.context, *variables.head) if name in variables.reader.inputs]
        first = next((name for name in order if name in names), None)
        later = order[order.index(first) :] if first else []
        if unset := [name for name in later if name in variables.head and name not in names]:
            problem = f"may change {unset[0]!r}, which is not continuous and so has no model."
            advice = f"Set do.{unset[0]} too. If neither influences the other, list both in data.context."
            raise sdk.InputError.at(f"do.{first}", f"{problem} {advice}")

    @torch.no_grad()
    def evaluate(self, batches: Iterable[pd.DataFrame]) -> Mapping[str, Any]:
        """A row's density is the mean of the flows'."""
        total, count = 0.0, 0
        for batch in batches:
            tensors = (self._tensor(each).split(self.BATCH_ROWS) for each in self.variables.arrays(sdk.as_table(batch)))
            for part in zip(*tensors, strict=True):
                total += torch.stack([flow.log_density(*part) for flow in self.network]).logsumexp(0).sum().item()
            count += len(batch)
        return {"log_likelihood": total / count - math.log(len(self.network))}

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        types = self.variables.reader.types
        types.update(dict.fromkeys(self.variables.modelled, "number"))
        return types

    def example(self) -> pd.DataFrame:
        middles = {name: [sum(each) / 2] for name, each in self.variables.ranges.items()}
        return pd.DataFrame(
            {name: [""] for name in self.variables.names} | self.variables.reader.example().to_dict("list") | middles
        )
