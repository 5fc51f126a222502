"""The base class of settings, and the value types that kinds build theirs from."""

import codecs
import contextlib
import enum
import glob
import json
import os
import re
import unicodedata
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raykiln.errors import InputError, suggest
from raykiln.spec.document import WrittenFloat, WrittenInt

EXAMPLES = Path(__file__).parents[1] / "examples"
EXAMPLE_PREFIX = "example:"
"""`example:NAME` in a job's files names a small file that comes with Raykiln, so that a template runs as it is."""

_unused_keys: ContextVar[set[str]] = ContextVar("unused_keys")


@contextlib.contextmanager
def noting_unused_keys() -> Iterator[set[str]]:
    """Collects the dotted keys that the settings validated in this block have no use for."""
    token = _unused_keys.set(keys := set[str]())
    try:
        yield keys
    finally:
        _unused_keys.reset(token)


class Settings(BaseModel):
    """A section of a job file. Unknown keys are refused, and `null` stands for a key's default."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and info.field_name:
            annotation = cls.model_fields[info.field_name].annotation
            if not _mentions(annotation, bool) and (_mentions(annotation, int) or _mentions(annotation, float)):
                raise ValueError(f"expected a number, got {str(value).lower()}.")
        return value

    @classmethod
    def derives_defaults(cls) -> bool:
        """Whether a key's default may follow from other keys, as under a preset."""
        validators = cls.__pydantic_decorators__.model_validators
        filling = [name for name, each in validators.items() if each.info.mode != "after" and name != "_drop_nulls"]
        return bool(filling) or any(each.default_factory_takes_validated_data for each in cls.model_fields.values())

    def refuse_if_set(self, section: str, *keys: str, because: str) -> None:
        """A setting that would be ignored is an error."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise InputError.at(f"{section}.{key}", f"{because}. Remove it.")
        _unused_keys.get(set()).update(f"{section}.{key}" for key in keys)


def _mentions(annotation: Any, wanted: type) -> bool:
    return annotation is wanted or any(_mentions(part, wanted) for part in get_args(annotation))


def as_text(value: Any) -> Any:
    """A number or a boolean as it was spelled, for keys that hold text."""
    if isinstance(value, WrittenInt | WrittenFloat):
        return value.text
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def absolute_path(text: str) -> Path:
    """A path from the folder where it was written: the job file's, or the current one for an override."""
    return Path(os.path.abspath(getattr(text, "folder", Path.cwd()) / Path(os.path.expanduser(text))))


def _absolute_text(value: Any) -> Any:
    text = as_text(value)
    return str(absolute_path(text)) if isinstance(text, str) and text else text


def _example_or_same(value: Any) -> Any:
    if not (isinstance(value, str) and value.startswith(EXAMPLE_PREFIX)):
        return value
    name, names = value.removeprefix(EXAMPLE_PREFIX), sorted(os.listdir(EXAMPLES))
    if name not in names:
        raise ValueError(f"there is no example {name!r}. {suggest(name, names)}")
    return str(EXAMPLES / name)


def absolute_pattern(value: Any) -> Any:
    """A glob pattern that means the same from any folder."""
    text = as_text(value)
    if not isinstance(text, str) or not text:
        return text
    if text.startswith(EXAMPLE_PREFIX):
        return glob.escape(_example_or_same(text))
    if "://" in text:
        raise ValueError(f"{text} is a URL. Download it to a folder that every node can read.")
    # The brackets in the name of a file or folder that exists are not wildcards.
    path = absolute_path(text)
    literal = next(each for each in (path, *path.parents) if os.path.exists(each))
    return os.path.normpath(os.path.join(glob.escape(str(literal)), path.relative_to(literal)))


_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) *([smhd]) *")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(duration: str) -> float:
    """The length of a duration such as `90s`, `10m` or `1h30m`."""
    total = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))
    if total <= 0 or _DURATION_PART.sub("", duration):
        raise ValueError(f"expected a time such as 90s, 10m or 1h30m, got {duration!r}.")
    return total


def _duration(text: str) -> str:
    seconds(text)
    return text


def known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise ValueError(f"there is no encoding {name!r}. Common ones are utf-8, cp1252 and latin-1.") from None


def _one_line(text: str) -> str:
    if not text.strip() or any(unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp") for each in text):
        raise ValueError(f"expected one line of text, got {text!r}.")
    return text


def _plain(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("expected finite numbers, text, true, false, or lists and sections of those.") from None


class NamesFiles(enum.Enum):
    """In a setting's `Annotated` type, it says that the full paths in it are files that the job reads."""

    PATH = enum.auto()
    PATTERN = enum.auto()


_SCALAR = str | float | bool

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, BeforeValidator(as_text, json_schema_input_type=_SCALAR)]
Label = Annotated[Text, AfterValidator(_one_line), Field(max_length=200)]
Duration = Annotated[str, BeforeValidator(as_text), AfterValidator(_duration)]
Encoding = Annotated[str, AfterValidator(known_encoding)]
Delimiter = Literal["auto", ",", ";", "\t", "|"]
OneOrMany = BeforeValidator(as_list, json_schema_input_type=str | float | list[str | float])
Labels = Annotated[list[Label], OneOrMany]
Parameters = dict[Label, Annotated[JsonValue, BeforeValidator(_plain)]]
FullPath = Annotated[str, Field(min_length=1), BeforeValidator(_absolute_text)]
FilePath = Annotated[FullPath, BeforeValidator(_example_or_same), NamesFiles.PATH]
Patterns = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(absolute_pattern)]], OneOrMany, NamesFiles.PATTERN
]
