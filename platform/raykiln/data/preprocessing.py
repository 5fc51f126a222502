"""Turn a table's columns into a model's numbers, and its outputs back into predictions."""

import collections
import decimal
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from raykiln.data.columns import (
    Floats,
    as_dates,
    as_numbers,
    distinct_labels,
    emptied,
    labels,
    numbers,
    refuse_cells,
    require_columns,
)
from raykiln.data.metrics import classification_scores, regression_scores
from raykiln.data.reading import TrainedTypes
from raykiln.errors import DamagedFile, InputError, TrainingError

MOST_CATEGORIES = 100
MOST_CLASSES = 1000
_FEWEST_ROWS_FOR_AN_ID = 20
_FEW_VALUES = 10
_FIRST_ROWS = 100
"""They show most columns of text to be neither numbers nor dates, which saves a pass over the rest."""
_NUMBER = re.compile(r"[-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?", re.ASCII)
_OTHER_DATE = re.compile(r"\d\d?([/ -])(?:\d\d?|[A-Za-z]{3,9})\1(?:\d\d){1,2}\b")
_AMOUNT = re.compile(r"[^\w\s]?\s?[-+]?\d[\d.,]*\s?\D{0,8}")
_LIKELY_EMPTY = ("NA", "N/A", "#N/A", "NAN", "NULL", "?")
_EPOCH = np.datetime64(0, "D")


class _Saved(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Numbers(_Saved):
    """A column of numbers, or of dates as days since 1970. It is standardised, and an empty cell gets the mean."""

    type: Literal["number", "date"]
    name: str
    mean: float
    scale: float
    marks_empty: bool = False
    """Whether a second feature says that the cell was empty. It does if any training cell was."""

    @classmethod
    def fit(cls, name: str, values: Floats, type: Literal["number", "date"] = "number") -> Self:
        filled = values[~np.isnan(values)]
        size = np.abs(filled).max() or 1.0  # The squares of very large or small numbers would overflow or vanish.
        mean, scale = (filled / size).mean() * size, (filled / size).std() * size if np.ptp(filled) else 1.0
        return cls(type=type, name=name, mean=mean, scale=scale, marks_empty=len(filled) < len(values))

    @property
    def features(self) -> list[str]:
        return [self.name, f"{self.name} is empty"] if self.marks_empty else [self.name]

    def fill(self, out: Floats, frame: pd.DataFrame) -> None:
        if self.type == "date":
            values, wrong = _days(frame[self.name])
            refuse_cells(frame, self.name, wrong, "Write a date like 2024-01-31.")
        else:
            values = numbers(frame, [self.name], allow_empty=True)[:, 0]
        out[:, 0] = np.where(np.isnan(values), 0, (values - self.mean) / self.scale)
        out[:, 1:] = np.isnan(values)[:, None]


class Categories(_Saved):
    """A column with one feature for each category. "" is the empty cell. Any other category sets none of them."""

    type: Literal["category"] = "category"
    name: str
    categories: tuple[str, ...]

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={each}" if each else f"{self.name} is empty" for each in self.categories]

    def amount(self) -> str | None:
        """One of the categories, if most of them look like amounts with a unit."""
        amounts = [each for each in self.categories if _AMOUNT.fullmatch(each)]
        if len(amounts) <= max(_FEW_VALUES, 0.8 * len(self.categories)) or all(map(str.isdecimal, amounts)):
            return None
        return next(each for each in amounts if not _NUMBER.fullmatch(each) or each == amounts[-1])

    def codes(self, frame: pd.DataFrame) -> NDArray[np.intp]:
        """Each cell's index in `categories`, or -1. One value has several spellings: 7.0, TRUE, NA for nothing."""
        exact = {category: index for index, category in enumerate(self.categories)}
        alike = collections.defaultdict(list)
        for category, index in exact.items():
            alike[_meaning(category)].append(index)
        only = {meaning: indices[0] for meaning, indices in alike.items() if len(indices) == 1}
        codes, distinct = distinct_labels(frame[self.name])
        return np.array([exact.get(each, only.get(_meaning(each), -1)) for each in distinct])[codes]

    def fill(self, out: Floats, frame: pd.DataFrame) -> None:
        codes = self.codes(frame)
        out[codes >= 0, codes[codes >= 0]] = 1


_Column = Annotated[Numbers | Categories, Field(discriminator="type")]


class Preprocessor(_Saved):
    """What was learned from the training rows. Save it with the model, by `to_json`."""

    input_columns: tuple[_Column, ...]
    target_columns: tuple[_Column, ...] = ()
    missing: tuple[str, ...] = ()
    """The words and numbers that stand for an empty cell."""
    warnings: tuple[str, ...] = ()
    """What the user should know about how the columns were treated."""

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        inputs: Sequence[str],
        targets: Sequence[str] = (),
        categorical: Collection[str] = (),
        missing: Sequence[str] = (),
        *,
        allow_none: bool = False,
        most_categories: int = MOST_CATEGORIES,
    ) -> Self:
        """`frame` holds the training rows and no others. Inputs that cannot help, such as constants, are left out."""
        require_columns(frame, [*inputs, *targets])
        frame, warnings = emptied(frame, [*inputs, *targets], missing), list[str]()
        fitted = [fit_target(frame, name, name in categorical, warnings, alone=len(targets) == 1) for name in targets]
        found = (_fit_input(frame, name, name in categorical, most_categories, warnings) for name in inputs)
        columns = list(filter(None, found))
        if not (columns or allow_none):
            raise InputError.at("data.inputs", " ".join(["No column is left to learn from.", *warnings[:5]]))
        return cls(
            input_columns=tuple(columns), target_columns=tuple(fitted), missing=tuple(missing), warnings=tuple(warnings)
        )

    @classmethod
    def of_classes(cls, name: str, found: Iterable[str]) -> Self:
        """With no inputs, for a kind that needs only a column's class indices, and predictions from probabilities."""
        column = Categories(name=name, categories=tuple(_sorted(set(found))))
        return cls(
            input_columns=(), target_columns=(column,), warnings=tuple(_spelling_doubts(name, column.categories))
        )

    def to_json(self) -> str:
        return self.model_dump_json(indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = f"The model's saved preprocessing is damaged ({error.errors()[0]['msg']})."
            raise DamagedFile(f"{problem} Restore the file, or train the model again.") from None

    @property
    def inputs(self) -> list[str]:
        """The columns that a table needs for predictions."""
        return [column.name for column in self.input_columns]

    @property
    def targets(self) -> list[str]:
        return [column.name for column in self.target_columns]

    @property
    def features(self) -> list[str]:
        """A name for each column of `x`."""
        return [name for column in self.input_columns for name in column.features]

    @property
    def classes(self) -> tuple[str, ...]:
        """In sorted order. Empty if the targets are numbers."""
        return next((each.categories for each in self.target_columns if isinstance(each, Categories)), ())

    @property
    def outputs(self) -> int:
        """How many values a model gives for a row."""
        return len(self.classes or self.target_columns)

    @property
    def types(self) -> TrainedTypes:
        """For the reader, so that another file's columns are read as the training file's were."""
        columns = (*self.input_columns, *self.target_columns)
        types = TrainedTypes({each.name: "number" if each.type == "number" else "text" for each in columns})
        types.missing = self.missing
        return types

    def example(self) -> pd.DataFrame:
        """One row of inputs."""
        row: dict[str, Any] = {}
        for column in self.input_columns:
            if isinstance(column, Categories):
                row[column.name] = column.categories[-1]
            else:
                row[column.name] = str(_EPOCH + round(column.mean)) if column.type == "date" else column.mean
        return pd.DataFrame([row])

    def x(self, frame: pd.DataFrame) -> Floats:
        """The inputs, as an array of shape (rows, features)."""
        require_columns(frame, self.inputs)
        frame = emptied(frame, self.inputs, self.missing)
        found, start = np.zeros((len(frame), len(self.features))), 0
        for column in self.input_columns:
            column.fill(found[:, start : (start := start + len(column.features))], frame)
        return found

    def y(self, frame: pd.DataFrame) -> NDArray[Any]:
        """Class indices, or the standardised targets. Its shape is (rows,), or with several targets (rows, targets)."""
        require_columns(frame, self.targets)
        frame = emptied(frame, self.targets, self.missing)
        if isinstance(column := self.target_columns[0], Categories):
            labels(frame, column.name)
            known = ", ".join(self.classes[:10]) + (", ..." if self.classes[10:] else "")
            codes = column.codes(frame)
            refuse_cells(frame, column.name, codes < 0, f"The model knows only the classes {known}. Use one of those.")
            return codes
        mean, scale = self._target_scales()
        values = (numbers(frame, self.targets) - mean) / scale
        return values[:, 0] if len(self.targets) == 1 else values

    def predictions(self, outputs: Any) -> pd.DataFrame:
        """The columns to give the user, from a model's probabilities, or its standardised targets."""
        values = self._in_users_units(outputs)
        if not self.classes:
            names = [f"prediction_{name}" for name in self.targets] if len(self.targets) > 1 else ["prediction"]
            return pd.DataFrame(values, columns=names)
        frame = pd.DataFrame(values, columns=[f"probability_{name}" for name in self.classes])
        frame.insert(0, "prediction", _class_values(self.classes)[values.argmax(axis=1)])
        return frame

    def scores(self, frame: pd.DataFrame, outputs: Any, prefix: str = "") -> dict[str, float]:
        """How well the outputs match the frame's targets: `rmse`, or `accuracy`, `auc` and `log_loss`."""
        if not len(frame):
            raise InputError("There are no rows to score. Give a table that has some.")
        values = self._in_users_units(outputs)
        if self.classes:
            scores = classification_scores(self.y(frame), values)
        else:
            scores = regression_scores(numbers(emptied(frame, self.targets, self.missing), self.targets), values)
        return {prefix + name: value for name, value in scores.items()}

    def _target_scales(self) -> Floats:
        return np.array([(each.mean, each.scale) for each in self.target_columns if isinstance(each, Numbers)]).T

    def _in_users_units(self, outputs: Any) -> Floats:
        values = np.asarray(outputs, float)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape[1:] != (self.outputs,):
            raise TrainingError(f"The model gave outputs of shape {values.shape}. Give {self.outputs} for each row.")
        if not self.classes:
            mean, scale = self._target_scales()
            return values * scale + mean
        if (values < 0).any() or (np.abs(values.sum(axis=1) - 1) > 0.02).any():
            raise TrainingError("The model's outputs are not probabilities. Apply a softmax to them.")
        return values


def fit_target(
    frame: pd.DataFrame, name: str, is_categorical: bool, warnings: list[str], *, alone: bool = True
) -> Numbers | Categories:
    """Text is classes, and so is a lone target whose numbers are only 0 and 1, or -1 and 1."""
    values = None if is_categorical else _numbers_in(frame, name)
    if values is not None:
        amounts = np.unique(values := numbers(frame, [name])[:, 0])
        if len(amounts) > 1 and not (alone and amounts[:3].tolist() in ([0, 1], [-1, 1])):
            if alone and len(amounts) <= min(_FEW_VALUES, len(frame) / 3) and (amounts == amounts.round()).all():
                problem = f"The target {name!r} has {len(amounts)} values, which are taken as amounts."
                warnings.append(f"{problem} If they are classes, list it in data.categorical.")
            return Numbers.fit(name, values)
    distinct = _sorted(set(labels(frame, name)))
    if len(distinct) < 2:
        problem = f"{name!r} is {distinct[0]!r} in every training row" if distinct else "there are no training rows"
        raise InputError.at("data.target", f"{problem}, so there is nothing to learn. Check the column and the files.")
    if not alone:
        raise InputError.at("data.target", f"{name!r} holds classes, and several targets must be numbers. Name one.")
    if len(distinct) > MOST_CLASSES or len(distinct) > max(len(frame) / 2, _FEW_VALUES):
        problem = f"{name!r} has {len(distinct):,} different values in {len(frame):,} rows"
        advice = "That is too many classes. Name another column, or write it as numbers."
        raise InputError.at("data.target", f"{problem}, such as {distinct[0][:40]!r}. {advice}")
    if unclear := [each for each in distinct if each.upper() in _LIKELY_EMPTY]:
        advice = "If it stands for an empty cell, list it in data.missing."
        warnings.append(f"{unclear[0]!r} is one of the classes of {name!r}. {advice}")
    return _categories(name, distinct, is_categorical, warnings)


def _fit_input(
    frame: pd.DataFrame, name: str, is_categorical: bool, most_categories: int, warnings: list[str]
) -> Numbers | Categories | None:
    column = frame[name]
    if column.dtype == object:
        nested = column.map(lambda value: isinstance(value, list | dict | np.ndarray)).to_numpy(bool)
        refuse_cells(frame, name, nested, "An input is a number or a category. Name the others in data.inputs.")
    if column.nunique(dropna=False) < 2:
        warnings.append(f"{name!r} is left out, as it is the same in every training row.")
        return None
    if not is_categorical:
        if _numbers_in(frame, name) is not None:
            return Numbers.fit(name, numbers(frame, [name], allow_empty=True)[:, 0])
        if not _days(column.head(_FIRST_ROWS))[1].any():
            days, wrong = _days(column)
            if not wrong.any() and not np.isnan(days).all():
                return Numbers.fit(name, days, "date")
    counts = collections.Counter(labels(frame, name, allow_empty=True))
    filled = len(frame) - counts[""]
    if not is_categorical and filled and all(_OTHER_DATE.match(each) for each in counts if each):
        problem = f"{name!r} is left out, as dates such as {max(counts)!r} are not read."
        warnings.append(f"{problem} Write them like 2024-01-31, or list it in data.categorical.")
        return None
    if not is_categorical and filled >= _FEWEST_ROWS_FOR_AN_ID and len(counts) > 0.9 * filled:
        advice = "If it holds amounts, write them as plain numbers."
        warnings.append(f"{name!r} is left out, as nearly every row has a text of its own. {advice}")
        return None
    kept = sorted(counts, key=lambda each: (-counts[each], each))[:most_categories]
    if len(kept) < len(counts):
        problem = f"{name!r} has {len(counts):,} categories"
        warnings.append(f"{problem}. Only the {most_categories} most frequent are told apart.")
    return _categories(name, _sorted(kept), is_categorical, warnings)


def _categories(name: str, found: list[str], is_categorical: bool, warnings: list[str]) -> Categories:
    column = Categories(name=name, categories=tuple(found))
    if not is_categorical:
        if example := column.amount():
            advice = "If they are amounts, write them as plain numbers."
            warnings.append(f"The cells of {name!r}, such as {example!r}, are taken as categories. {advice}")
        warnings += _spelling_doubts(name, found)
    return column


def _spelling_doubts(name: str, found: Iterable[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for each in found:
        if (first := spellings.setdefault(unicodedata.normalize("NFKC", each).casefold().rstrip("."), each)) != each:
            problem = f"{name!r} has both {first!r} and {each!r}, which are told apart."
            return [f"{problem} If they are the same, use one spelling."]
    return []


def _numbers_in(frame: pd.DataFrame, name: str) -> Floats | None:
    """The column's values, if they are numbers. So is text that spells numbers, as JSON may have it, but not ids."""
    column = frame[name]
    is_text = not pd.api.types.is_numeric_dtype(column)
    if pd.api.types.is_bool_dtype(column) or (is_text and as_numbers(column.head(_FIRST_ROWS))[1].any()):
        return None
    values, words = as_numbers(column)
    if words.any() or np.isnan(values).all():
        return None
    has_ids = is_text and any(re.fullmatch(r"0\d+|\d{19,}", each) for each in distinct_labels(column)[1])
    return None if has_ids else values


def _days(column: pd.Series) -> tuple[Floats, NDArray[np.bool_]]:
    """Since 1970. Also gives which cells are neither dates nor empty."""
    dates, wrong = as_dates(column)
    return (dates - _EPOCH) / np.timedelta64(1, "D"), wrong


def _meaning(label: str) -> Any:
    if _NUMBER.fullmatch(label):
        return decimal.Decimal(label)
    if label.upper() in _LIKELY_EMPTY:
        return ""  # pandas empties these cells, and the reader keeps them.
    return label.casefold()


def _sorted(names: Collection[str]) -> list[str]:
    """Numbers by their value, so that 2 comes before 10."""
    if all(_NUMBER.fullmatch(name) for name in names if name):
        return sorted(names, key=lambda name: (bool(name), decimal.Decimal(name or 0), name))
    return sorted(names)


def _class_values(classes: Sequence[str]) -> NDArray[Any]:
    """Classes that were numbers or booleans are predicted as such, so that they compare equal to the target's."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", each, re.ASCII) for each in classes):
        return np.array(list(map(int, classes)))
    return np.array([False, True]) if list(classes) == ["False", "True"] else np.array(classes, object)
