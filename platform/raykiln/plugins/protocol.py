"""The class of a kind's trained model. Loading, export, the registry, `predict` and `eval` all follow from it."""

import abc
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Protocol, Self

from raykiln.storage.store import Store


class Model(abc.ABC):
    """A model that answers in rows.

    The parameters of `predict`, `evaluate` and `read`, after the first, are the `key=value` words of the commands.
    """

    BATCH_ROWS: ClassVar[int | None] = 8192
    """The most rows in a batch. With None a file is one batch, and `predict` may give any number of rows for it."""
    READS_FOLDERS: ClassVar[bool] = False
    """Whether a folder is one input. If not, it stands for the files under it, in sorted order."""
    EVALUATES_FILES: ClassVar[bool] = False
    """Whether `evaluate` gets the paths of the files, and not what `read` makes of them."""
    REGISTERED_AS_SAVED: ClassVar[bool] = False
    """Whether the registry gets what `save` writes, in place of the run's model files."""

    origin: Mapping[str, Any] = MappingProxyType({})
    """Set by `raykiln.load_model`: its `kind`, its `run`, whether that `finished`, its `step` and the `total_steps`."""

    @abc.abstractmethod
    def save(self, folder: Store) -> None:
        """Write all that `load` needs."""

    @classmethod
    @abc.abstractmethod
    def load(cls, folder: Store) -> Self:
        """From a run's model files or an export, both checked. The folder may be gone once this returns."""

    # Each kind has its own parameters, and these signatures accept any.
    @abc.abstractmethod
    def predict(self, *batch: Any, **options: Any) -> Any:
        """`predict(batch)`: one answer for each row, as a data frame, a dict of columns, or the column `prediction`."""

    @abc.abstractmethod
    def evaluate(self, *batches: Any, **options: Any) -> Mapping[str, Any]:
        """`evaluate(batches)`: {metric: value} over all of them. One that is scored by playing has only keywords."""

    def read(self, file: Path, **table: Any) -> Iterator[Any]:
        """The batches of a file: data frames of a table, arrays of a .npy, dicts of arrays of a .npz."""
        from raykiln.plugins.batches import read_batches  # It imports pandas.

        return read_batches(file, self.BATCH_ROWS, self.column_types(), table)

    def column_types(self) -> Mapping[str, Literal["number", "text"]]:
        """How to read a table's columns, so that a category such as 007 stays what it was in training."""
        return {}

    def example(self) -> Any:
        """A small batch, from which MLflow's signature is made. Without one, MLflow checks no input."""
        return None

    def use_gpu(self) -> None:  # noqa: B027
        """Move to a GPU, if there is one. `raykiln predict` and `raykiln eval` call it, and `load_model` does not."""


class Answer(Protocol):
    """What a `FileModel` makes of one file. If it has `warnings`, the user is told them."""

    def save(self, path: Path) -> None: ...

    def summary(self) -> Mapping[str, Any]:
        """A few figures, for the terminal."""


class FileModel(Model):
    """A model that makes a file of each file: `predict(file)` gives an `Answer`, and `evaluate(files)` the metrics."""

    EVALUATES_FILES = True
    WRITES: ClassVar[tuple[str, ...]]
    """The endings that an answer can be saved with, the usual one first."""

    def read(self, file: Path) -> Iterator[Any]:  # type: ignore[override]
        yield file

    def ending_for(self, file: Path) -> str:
        """That of this input's answer, where the user names none."""
        return self.WRITES[0]

    def inputs_among(self, files: list[Path]) -> list[Path]:
        """Those of the named files that are inputs, and not parts of another."""
        return files

    def parts_of(self, file: Path) -> list[Path]:
        """The other files that an input is read from. No answer replaces one."""
        return []
