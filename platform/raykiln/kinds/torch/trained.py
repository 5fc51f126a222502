"""The trained model of a `torch` run."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import pandas
import torch
from torch import nn

from raykiln.engines.devices import current_gpu
from raykiln.engines.gradient.draws import keeping_the_generators, seed_draws
from raykiln.engines.gradient.trained import load_trained, weights_in, write_weights
from raykiln.errors import InputError
from raykiln.kinds.torch.answers import raw_columns
from raykiln.kinds.torch.batches import Caller, real_type, to_device
from raykiln.kinds.torch.blueprint import Rebuilding
from raykiln.kinds.torch.built import Built, answer
from raykiln.kinds.torch.description import GLOBALS, Description
from raykiln.kinds.torch.inputs import IMAGE_ENDINGS, Choice, Samples, read_image
from raykiln.kinds.torch.loading import collated, in_order
from raykiln.kinds.torch.module_globals import set_globals
from raykiln.kinds.torch.scores import BY_BATCH, Scores
from raykiln.kinds.torch.user_code import UserCode
from raykiln.plugins.batches import as_rows
from raykiln.plugins.protocol import Model
from raykiln.spec.imports import copies_folder, importing_from
from raykiln.spec.values import Labels
from raykiln.storage.store import Store

logger = logging.getLogger(__name__)

_EXAMPLE_ROWS = 4


class TorchModel(Model):
    model: nn.Module
    """On the CPU, and in eval mode."""

    def __init__(self, description: Description, weights: dict[str, torch.Tensor]) -> None:
        self._description, self._copies = description, copies_folder()
        self._code, self._device = UserCode(description.task, description.folder, key=""), torch.device("cpu")
        with self._in_users_code(), self._code.at_home(forgiving=True), self._code.blamed("loading the model"):
            self._parts = Rebuilding(description.constants).value(description.blueprint)
            set_globals(self._parts.pop(GLOBALS, {}))
        self.model = self._part("model")
        load_trained(self.model, weights)
        parameters = dict(self.model.named_parameters())
        self._buffers = {name: each for name, each in weights.items() if name not in parameters}
        self._caller, self._real = Caller(self.model, description.target), real_type(self.model)

    @classmethod
    def load(cls, folder: Store) -> Self:
        return cls(Description.read(folder), weights_in(folder))

    def save(self, folder: Store) -> None:
        self._description.write(folder)
        write_weights(folder, self._weights())

    def _weights(self) -> dict[str, torch.Tensor]:
        return {name: each.detach().cpu() for name, each in self.model.named_parameters()} | self._buffers

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self._device = gpu
            self.model.to(gpu)

    def read(self, file: Path, **table: Any) -> Iterator[Any]:
        return iter([read_image(file)]) if file.suffix.lower() in IMAGE_ENDINGS else super().read(file, **table)

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        return {name: "text" for name, each in self._description.form.inputs.items() if each.holder == "text"}

    def example(self) -> Any:
        form = self._description.form
        fields = {name: form.inputs[name] for name in form.needed}
        if self._parts.get("prepare", True) or not fields or not all(each.size for each in fields.values()):
            return None
        arrays = {name: each.examples(_EXAMPLE_ROWS) for name, each in fields.items()}
        return arrays if len(arrays) > 1 or form.is_named else next(iter(arrays.values()))

    def predict(
        self,
        batch: Any,
        columns: Labels | None = None,
        ignore: Labels | None = None,
        target: str | None = None,
        raw: bool = False,
    ) -> pandas.DataFrame:
        """`raw` gives the model's own numbers, also for a classifier."""
        description, frames = self._description, []
        uneven = any(None in each.shape for each in description.form.inputs.values())
        # An answer for each token would be padded as its neighbours are.
        alone = uneven and description.meaning.sort == "values" and description.form.target_follows is not None
        samples = self._samples.of(batch, Choice(columns, ignore, target), with_targets=False)
        with self._answering():
            for _, each in self._batches(samples, 1 if alone else description.batch):
                output, _ = self._answer(each, blind=True)
                named: dict[str, Any] = raw_columns(output) if raw else description.meaning.columns(output)
                frames.append(as_rows({name: each.tolist() for name, each in named.items()} if alone else named, None))
        rows = pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame({"prediction": []})
        return rows.set_axis(batch.index) if isinstance(batch, pandas.DataFrame) else rows

    def evaluate(
        self,
        batches: Iterable[Any] | None = None,
        columns: Labels | None = None,
        ignore: Labels | None = None,
        target: str | None = None,
    ) -> dict[str, float]:
        """`loss` and the task's metrics. With no data it builds the task again, and scores its validation set."""
        size, choice = self._description.batch, Choice(columns, ignore, target)
        loss, metrics = self._part("loss"), self._part("metrics")
        if batches is not None:
            reader = self._samples
            samples = (sample for batch in batches for sample in reader.of(batch, choice, with_targets=True))
            with self._answering():
                return self._score(self._batches(samples, size), loss, metrics)
        with self._answering(), self._code.at_home():
            built = self._build("No data is given, so the task is built again for its validation set")
            if not built.val_size:
                raise InputError("The task has no `val`. Name some data after the model.")
            own = ((len(each.indices), built.val.batch(each)) for each in in_order(built.val_size, size))
            return self._score(own, loss, metrics)

    def _score(self, batches: Iterable[tuple[int, Any]], loss: Any, metrics: Any) -> dict[str, float]:
        scores = Scores(loss.to(self._device) if isinstance(loss, nn.Module) else loss, metrics or {}, self._code)
        for number, (rows, batch) in enumerate(batches):
            seed_draws(self._device, self._description.seed, "validation", number)
            scores.add(number, rows, *self._answer(batch))
        totals = scores.totals()
        if not scores.whole:
            logger.warning("%s", BY_BATCH)
        return totals

    def _answer(self, batch: Any, *, blind: bool = False) -> tuple[Any, Any]:
        advice = self._description.form.shape_words()
        return answer(self.model, self._caller, to_device(batch, self._device), self._code, blind=blind, advice=advice)

    def _batches(self, samples: Iterator[Any], size: int) -> Iterator[tuple[int, Any]]:
        while some := list(itertools.islice(samples, size)):
            yield len(some), collated(some, self._part("collate"), self._real, self._code)

    @functools.cached_property
    def _samples(self) -> Samples:
        description = self._description
        return Samples(description.form, description.meaning.classes, self._part("prepare"), self._code)

    def _part(self, name: str) -> Any:
        """One that the blueprint could not hold comes from the task's function."""
        if name not in self._parts:
            with self._in_users_code(), self._code.at_home(), torch.enable_grad():
                task = self._build(f"The task's `{name}` could not be saved, so the task is built again").task
            # A loss may hold a layer, which must be the trained one, and not that of another copy of the model.
            if name == "model":
                self._parts = dict(vars(task))
            else:
                load_trained(task.model, self._weights())
                task.model.to(self._device)
                self._parts = vars(task) | self._parts
        return self._parts[name]

    def _build(self, because: str) -> Built:
        try:
            return Built(self._code, dict(self._description.params), self._description.seed)
        except InputError as error:
            raise InputError(f"{because}, and that needs its data. {error}") from None

    @contextlib.contextmanager
    def _in_users_code(self) -> Iterator[None]:
        with keeping_the_generators(), importing_from(self._copies):
            yield

    @contextlib.contextmanager
    def _answering(self) -> Iterator[None]:
        self.model.eval()
        with self._in_users_code(), torch.no_grad():
            seed_draws(self._device, self._description.seed, "prediction")
            yield
