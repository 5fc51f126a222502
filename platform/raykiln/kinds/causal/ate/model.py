"""The folds' models, which say for a new row how likely the treatment is and what it would change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd

from raykiln import sdk
from raykiln.kinds.causal.ate import estimators, overlap
from raykiln.kinds.causal.ate.folds import Fold, Rows
from raykiln.kinds.causal.ate.roles import Roles
from raykiln.kinds.causal.ate.settings import AteJob
from raykiln.kinds.causal.ate.study import FEWEST_IN_AN_ARM, require_both_arms
from raykiln.kinds.causal.learners import Learned

if TYPE_CHECKING:
    from raykiln.kinds.causal.ate.encoders import Encoder

_SCALING = ("centres", "spreads")


@dataclass(frozen=True)
class Method:
    estimator: str
    clip: float
    confidence: float
    holes: Sequence[overlap.Hole]

    @classmethod
    def of(cls, job: AteJob, rows: Rows) -> Self:
        clip = overlap.usual_clip(rows.treated) if job.clip == "auto" else job.clip
        return cls(job.estimator, clip, job.confidence, overlap.find_holes(rows.x, rows.treated, rows.groups))

    def propensity(self, x: np.ndarray, repeats: Sequence[estimators.Predictions]) -> np.ndarray:
        """The one that the overlap is judged by."""
        return overlap.with_holes(np.median([each["propensity"] for each in repeats], axis=0), x, self.holes)

    def effect(self, rows: Rows, roles: Roles, repeats: Sequence[estimators.Predictions]) -> dict[str, Any]:
        """The estimate, or None in its place if the overlap does not support it."""
        groups, propensity = rows.groups if roles.group else None, self.propensity(rows.x, repeats)
        found: dict[str, Any] = dict.fromkeys(("estimate", "standard_error", "interval"))
        if self.estimator in (supported := overlap.supported(rows.treated, propensity, self.clip)):
            scores = (estimators.scores(self.estimator, rows.treated, rows.y, each, self.clip) for each in repeats)
            effect = estimators.combined([estimators.solve(*each, groups) for each in scores])
            found = estimators.with_interval(effect, self.confidence, groups)
        clipped = float(np.mean(~overlap.in_overlap(propensity, self.clip)))
        losses = pd.DataFrame(map(rows.losses, repeats)).mean().to_dict()
        return found | {"supported_estimators": supported, "clipped_share": clipped} | losses


@dataclass(eq=False)
class Effects(sdk.Model):
    roles: Roles
    method: Method
    folds: list[Fold]
    encoders: dict[str, "Encoder"]
    estimate: float | None

    BATCH_ROWS = 2048

    def vectors(self, frame: pd.DataFrame) -> list[np.ndarray]:
        if not self.encoders:
            return []
        from raykiln.kinds.causal.ate.encoders import embeddings  # It imports torch.

        found = zip(embeddings(frame, self.roles, self.encoders, staged=False), self.folds[0].centres[1:], strict=True)
        return [np.broadcast_to(each, (len(frame), len(centre))) for each, centre in found]  # All may be empty.

    def _predictions(self, batch: Any) -> dict[str, np.ndarray]:
        vectors = self.vectors(frame := sdk.as_table(batch))
        x = self.roles.x(frame)
        found = [fold.predict(x, vectors) for fold in self.folds]
        return {name: np.mean([each[name] for each in found], axis=0) for name in found[0]}

    def predict(self, batch: pd.DataFrame) -> pd.DataFrame:
        """`prediction` is the effect for rows like this one. It is empty where one arm has no such rows."""
        found = self._predictions(batch)
        effect: Any = self.estimate if "outcome" in found else found["outcome_treated"] - found["outcome_untreated"]
        found["propensity"] = self.method.propensity(self.roles.x(batch), [found])
        inside = overlap.in_overlap(found["propensity"], self.method.clip)
        return pd.DataFrame({"prediction": np.where(inside, np.array(effect, float), np.nan), **found})

    def evaluate(self, batches: Iterable[pd.DataFrame]) -> Mapping[str, Any]:
        """The effect in other rows than the run's, and the losses there."""
        roles, frames, parts = self.roles, [], []
        needed = dict.fromkeys(filter(None, [roles.treatment, roles.outcome, roles.group, *roles.covariates.inputs]))
        for batch in batches:
            parts.append(self._predictions(batch))
            Rows.of(batch, roles, [])  # Only here is it still known which file lacks a column.
            frames.append(batch[list(needed)])
        require_both_arms(frame := pd.concat(frames), roles, FEWEST_IN_AN_ARM)
        found = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
        return self.method.effect(Rows.of(frame, roles, []), roles, [found])

    def save(self, folder: sdk.Store) -> None:
        arrays, folds = dict[str, np.ndarray](), []
        for number, fold in enumerate(self.folds):
            for name in _SCALING:
                arrays |= {f"{number}/{name}/{index}": each for index, each in enumerate(getattr(fold, name))}
            for name, each in fold.learned.items():
                arrays |= {f"{number}/{name}/{key}": array for key, array in each.arrays.items()}
            folds.append({name: [one.name, one.is_classifier, list(one.arrays)] for name, one in fold.learned.items()})
        encoders = {medium: each.save(folder / medium) for medium, each in self.encoders.items()}
        values = {"roles": self.roles.model_dump(), "method": vars(self.method), "estimate": self.estimate}
        sdk.Saved(values | {"encoders": encoders, "folds": folds}, arrays).write(folder)

    @classmethod
    def load(cls, folder: sdk.Store) -> Self:
        saved, folds, encoders = sdk.Saved.read(folder), [], {}
        values, arrays = saved.values, saved.arrays
        holes = [overlap.Hole(*each) for each in values["method"]["holes"]]
        roles, method = Roles.model_validate(values["roles"]), Method(**values["method"] | {"holes": holes})
        parts = range(1 + len(roles.text) + len(roles.images))
        for number, fold in enumerate(values["folds"]):
            learned = {
                name: Learned(learner, is_classifier, {key: arrays[f"{number}/{name}/{key}"] for key in keys})
                for name, (learner, is_classifier, keys) in fold.items()
            }
            centres, spreads = ([arrays[f"{number}/{name}/{index}"] for index in parts] for name in _SCALING)
            folds.append(Fold(centres, spreads, learned))
        for medium, hub_id in values["encoders"].items():
            from raykiln.kinds.causal.ate.encoders import Encoder

            encoders[medium] = Encoder(hub_id or str(folder / medium), medium).loaded()
        return cls(roles, method, folds, encoders, values["estimate"])

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        types, roles = self.roles.covariates.types, self.roles
        types.update(dict.fromkeys(filter(None, [*roles.text, *roles.images, roles.group]), "text"))
        return types

    def example(self) -> pd.DataFrame:
        embedded = dict.fromkeys(self.roles.text, "An example.") | dict.fromkeys(self.roles.images, "")
        return self.roles.covariates.example().assign(**embedded)

    def use_gpu(self) -> None:
        for each in self.encoders.values():
            each.device = sdk.current_gpu() or each.device
