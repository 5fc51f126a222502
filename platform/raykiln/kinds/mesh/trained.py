"""A trained surrogate, and its predictions on new meshes: from files, or from arrays in MLflow's registry."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import NonNegativeInt

from raykiln.engines.devices import current_gpu
from raykiln.engines.gradient.trained import load_trained, read_weights, weights_in, write_weights
from raykiln.errors import InputError
from raykiln.kinds.mesh.data.cases import refuse_pieces, without_companions
from raykiln.kinds.mesh.data.conditions import read_conditions
from raykiln.kinds.mesh.data.dataset import Dataset, choose_conditions
from raykiln.kinds.mesh.data.schema import Ranges, Schema
from raykiln.kinds.mesh.data.table import Table, tabulate
from raykiln.kinds.mesh.files.companions import companions, members
from raykiln.kinds.mesh.files.formats import BadMesh
from raykiln.kinds.mesh.files.mesh import Mesh, flat_axes
from raykiln.kinds.mesh.files.reading import naming, read_meshes
from raykiln.kinds.mesh.model.footprint import tile_points
from raykiln.kinds.mesh.model.noise import sample_key
from raykiln.kinds.mesh.model.shape import Shape
from raykiln.kinds.mesh.model.transolver import Transolver, own_memory
from raykiln.kinds.mesh.prediction import Prediction
from raykiln.kinds.mesh.scores import Scorer
from raykiln.kinds.mesh.settings import ForceSettings, TransolverJob
from raykiln.plugins.interface import Served
from raykiln.plugins.protocol import FileModel
from raykiln.runs.folder import RunFolder
from raykiln.runs.lookup import PathLike
from raykiln.runs.trained import model_folder, read_description
from raykiln.spec.values import Delimiter, Encoding, FilePath, Labels
from raykiln.storage.store import Store

_DESCRIPTION_FILE = "model.json"
_SEVERAL = "The file holds several meshes, and this is the first. Choose another with sample=N."

Conditions = Mapping[str, float | Sequence[float]]


@dataclass(frozen=True)
class Description:
    """All that is needed, beside the weights, to predict."""

    shape: Shape
    schema: Schema
    forces: ForceSettings
    noise_key: int
    """A model that trained with noise predicts best with it. One fixed key makes that repeatable."""
    coordinates: str | None
    ranges: Ranges
    blocks: Sequence[str] = ()

    @classmethod
    def of(cls, job: TransolverJob, data: Dataset) -> "Description":
        shape, key = job.model.shape_for(data.schema), sample_key(job.seed)
        return cls(shape, data.schema, job.forces, key, job.data.coordinates, data.ranges, job.data.blocks)

    def write(self, folder: Store) -> None:
        folder.write_json(_DESCRIPTION_FILE, asdict(self) | {"forces": self.forces.model_dump()})

    @classmethod
    def read(cls, folder: Store) -> "Description":
        return read_description(folder, _DESCRIPTION_FILE, cls._from_json)

    @classmethod
    def _from_json(cls, values: dict[str, Any]) -> "Description":
        parts = {"shape": Shape, "schema": Schema, "forces": ForceSettings}
        values |= {name: part(**values[name]) for name, part in parts.items()}
        ranges = values.get("ranges")
        values["ranges"] = Ranges.from_json(ranges) if ranges else Ranges.estimated(values["schema"])
        return cls(**values)


@dataclass(frozen=True)
class Surrogate(FileModel):
    WRITES = (".vtu",)

    model: Transolver
    description: Description

    def predict(
        self,
        path: PathLike,
        conditions: Conditions | None = None,
        *,
        sample: NonNegativeInt | None = None,
        blocks: Labels | None = None,
        extrapolate: bool = False,
        conditions_file: FilePath | None = None,
        encoding: Encoding = "utf-8",
        delimiter: Delimiter = "auto",
    ) -> Prediction:
        """Predict one mesh of a file. `conditions` replace those of the table or the file, and `blocks` the job's."""
        [given] = self._conditions([Path(path)], conditions, conditions_file, encoding, delimiter).values()
        with naming(path):
            count, meshes = 0, self._read(Path(path), blocks)
            for count, mesh in enumerate(meshes, start=1):
                if count == (sample or 0) + 1:
                    prediction = self.predict_mesh(mesh, given, extrapolate=extrapolate)
                    notes = [_SEVERAL] if sample is None and next(meshes, None) else []
                    return replace(prediction, source=Path(path).absolute(), warnings=(*prediction.warnings, *notes))
            raise BadMesh(f"has {count} samples, counted from 0. Choose one of those.")

    def evaluate(
        self,
        files: Iterable[PathLike],
        *,
        conditions: Conditions | None = None,
        blocks: Labels | None = None,
        extrapolate: bool = False,
        conditions_file: FilePath | None = None,
        encoding: Encoding = "utf-8",
        delimiter: Delimiter = "auto",
    ) -> dict[str, Any]:
        """The validation metrics, on every mesh of these files. They may come as a mapping to each one's conditions."""
        scorer, sums = Scorer(self.description.schema, self.description.forces), []
        own = {Path(path): each for path, each in files.items()} if isinstance(files, Mapping) else {}
        for path, given in self._conditions(
            [*map(Path, files)], conditions, conditions_file, encoding, delimiter
        ).items():
            with naming(path):
                for mesh in self._read(path, blocks):
                    chosen = {**given, **own.get(path, {})}
                    sums.append(self.predict_mesh(mesh, chosen, needs_truth=True, extrapolate=extrapolate).sums())
        return {**scorer.metrics(np.stack(sums)), "samples": len(sums)}

    def inputs_among(self, files: list[Path]) -> list[Path]:
        refuse_pieces(meshes := without_companions(files))
        return meshes

    def parts_of(self, file: Path) -> list[Path]:
        return list(companions(file, members))

    def use_gpu(self) -> None:
        if gpu := current_gpu():
            self.model.to(gpu)

    def save(self, folder: Store) -> None:
        write_weights(folder, {name: each.cpu() for name, each in self.model.state_dict().items()})
        self.description.write(folder)

    @classmethod
    def load(cls, folder: Store) -> Self:
        return cls.restore(weights_in(folder), Description.read(folder))

    @classmethod
    def restore(cls, weights: dict[str, torch.Tensor], description: Description) -> Self:
        model = Transolver(description.shape)
        load_trained(model, weights)
        return cls(model, description)

    def _conditions(
        self, paths: list[Path], given: Conditions | None, file: str | None, encoding: str, delimiter: str
    ) -> dict[Path, Conditions]:
        names, meshes = list(self.description.schema.conditions), map(Path.absolute, paths)
        table = read_conditions(Path(file), names, meshes, encoding, delimiter) if file else {}
        return {path: {**table.get(path.absolute(), {}), **(given or {})} for path in paths}

    def _read(self, path: Path, blocks: Sequence[str] | None) -> Iterator[Mesh]:
        return read_meshes(path, self.description.coordinates, blocks or self.description.blocks)

    def predict_mesh(
        self, mesh: Mesh, conditions: Conditions | None = None, *, needs_truth: bool = False, extrapolate: bool = False
    ) -> Prediction:
        """Beside the mesh and the result, this takes the memory of one tile."""
        schema = self.description.schema
        warnings: list[str] = []
        has_truth = needs_truth or schema.targets.keys() <= {*mesh.point_fields, *mesh.cell_fields}
        try:
            table = self._table(mesh, has_truth)
        except BadMesh as error:
            if needs_truth or not has_truth:
                raise
            table, has_truth = self._table(mesh, with_truth=False), False
            warnings.append(f"The prediction is not compared with the file, which {str(error).partition('. ')[0]}.")
        given = {name: np.atleast_1d(value) for name, value in (conditions or {}).items()}
        if unknown := given.keys() - schema.conditions.keys():
            raise BadMesh(
                f"was given the condition {min(unknown)!r}. The model takes: {', '.join(schema.conditions) or 'none'}."
            )
        chosen = choose_conditions(
            list(schema.conditions), mesh.conditions | given, "or give it as conditions.NAME=VALUE"
        )
        _require_sizes({name: len(values) for name, values in chosen.items()}, schema.conditions)
        given_values = {name: np.array([values]) for name, values in chosen.items()}
        if excess := "; ".join(self.description.ranges.excesses(table.positions, table.fields | given_values)):
            if not extrapolate:
                advice = "Check the units. To predict anyway, add extrapolate=True."
                raise BadMesh(f"lies far outside what the model was trained on: {excess}. {advice}")
            warnings.append(f"This is an extrapolation: {excess}.")

        columns = [table.positions, *(table.fields[name] for name in schema.inputs)]
        values = self.stream(columns, np.array([value for each in chosen.values() for value in each]))
        truth = np.hstack([table.fields[name] for name in schema.targets]).astype(np.float64) if has_truth else None
        scorer = Scorer(schema, self.description.forces)
        return Prediction(mesh, values, truth, table.areas, chosen, scorer, tuple(warnings))

    def _table(self, mesh: Mesh, with_truth: bool) -> Table:
        schema = self.description.schema
        table = tabulate(mesh, list(schema.inputs), list(schema.targets) if with_truth else [], schema.location)
        _require_sizes({name: values.shape[1] for name, values in table.fields.items()}, schema.inputs | schema.targets)
        if schema.dimensions == 2 and not flat_axes(np.ptp(table.positions, axis=0))[2]:
            raise BadMesh("varies in z, and the model was trained on flat meshes. Give one in the xy plane.")
        return table

    def stream(self, columns: list[np.ndarray], conditions: np.ndarray) -> np.ndarray:
        """[rows, targets] from the positions and the inputs of one mesh, and its conditions end to end."""
        schema, key, device = self.description.schema, self.description.noise_key, self.model.offset.device
        count, length = len(columns[0]), tile_points(self.model.shape, *own_memory(device))
        standard = torch.from_numpy(schema.standard_conditions(conditions[None])).to(device)

        def chunks() -> Iterator[tuple[int, torch.Tensor]]:
            for start in range(0, count, length):
                rows = np.hstack([each[start : start + length] for each in columns]).astype(np.float64)
                yield start, torch.from_numpy(schema.standard_features(rows))[None].to(device)

        states = self.model.cache_states(chunks, standard, key)
        values = np.empty((count, self.model.shape.outputs))
        for start, features in chunks():
            outputs = self.model.predict(states, start, features, standard, key)
            values[start : start + length] = schema.physical(outputs[0].cpu().numpy())
        return values


def _require_sizes(found: Mapping[str, int], trained: Mapping[str, int]) -> None:
    for name, size in found.items():
        if size != trained[name]:
            raise BadMesh(f"has {size} components in {name!r}, and the model has {trained[name]}. Export it alike.")


def load_model(run: RunFolder) -> Surrogate:
    return Surrogate.restore(read_weights(run), Description.read(model_folder(run)))


def serve(surrogate: Surrogate) -> Served:
    schema, ranges = surrogate.description.schema, surrogate.description.ranges
    sizes = {"points": 3, **schema.inputs}

    def predict(inputs: Mapping[str, np.ndarray], extrapolate: bool = False) -> dict[str, np.ndarray]:
        if len(rows := {len(inputs[name]) for name in sizes}) > 1 or 0 in rows:
            raise InputError(f"{', '.join(sizes)} have {sorted(rows)} rows. Give each one row for every point.")
        for name in (*sizes, *schema.conditions):
            if not np.isfinite(inputs[name]).all():
                raise InputError(f"{name} has NaN or infinity. Give finite numbers.")
        for name in schema.conditions:
            if len(np.unique(inputs[name], axis=0)) != 1:
                raise InputError(f"The condition {name} holds for the whole mesh. Give it one row.")
        if not extrapolate and (excess := "; ".join(ranges.excesses(inputs["points"], inputs))):
            advice = "Check the units. To predict anyway, pass params={'extrapolate': True}."
            raise InputError(f"The input lies far outside what the model was trained on: {excess}. {advice}")
        conditions = np.array([value for name in schema.conditions for value in inputs[name][0]])
        values = surrogate.stream([inputs[name] for name in sizes], conditions)
        return {name: values[:, columns] for name, columns in schema.target_slices().items()}

    return Served(_example(ranges), predict, {"extrapolate": False}, extra="mesh")


def _example(ranges: Ranges) -> dict[str, np.ndarray]:
    """Two points that the model accepts, as MLflow tries the example."""
    box = ranges.coordinates
    middle, widths = np.add(box.low, box.high) / 2, np.subtract(box.high, box.low)
    half = widths / 2 * min(1.0, box.most / (float(np.linalg.norm(widths)) or 1)) / (1 if ranges.exact else 2)
    example = {"points": np.stack([middle - half, middle + half])}
    for name, each in ranges.fields.items():
        larger = np.where(np.abs(each.low) > np.abs(each.high), each.low, each.high)
        example[name] = np.tile(larger.astype(np.float64), (2, 1))
    return example
