"""A kind's model as MLflow's registry offers it."""

import pkgutil
import tempfile
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, NoReturn

from raykiln.errors import InputError
from raykiln.plugins.interface import Kind, Served
from raykiln.plugins.options import choose, fields_of
from raykiln.plugins.protocol import FileModel, Model
from raykiln.spec.overrides import parse_override
from raykiln.storage.store import Store


def serve(kind: Kind, model: Any) -> Served:
    served: Served = pkgutil.resolve_name(kind.serve)(model) if kind.serve else _served(model, kind.extra)
    return served


def _served(model: Model, extra: str | None) -> Served:
    fields = fields_of(model.predict)
    # MLflow takes a parameter's type from its default. Any other key is text, as on the command line.
    plain = {name: each for name, (_, each) in fields.items() if isinstance(each, bool | int | float | str)}

    def predict(inputs: Any, **params: Any) -> Any:
        import pandas

        from raykiln.plugins.batches import as_rows

        written = (parse_override(f"{key}={text}") for key, text in params.items() if key not in plain and text != "")
        [options] = choose({key: params[key] for key in plain.keys() & params.keys()} | dict(written), [fields])
        if isinstance(model, FileModel):
            files = zip(inputs["file"], inputs["content"], strict=True)
            return pandas.DataFrame([_answer(model, name, content, options) for name, content in files])
        batch = inputs.reset_index(drop=True) if isinstance(inputs, pandas.DataFrame) else inputs
        return as_rows(model.predict(batch, **options), batch)

    return Served(model.example(), predict, {name: plain.get(name, "") for name in fields}, extra)


def _answer(model: FileModel, name: str, content: bytes, options: dict[str, Any]) -> dict[str, Any]:
    """A server shares no disk with its callers, so files come and go as bytes."""
    if not isinstance(content, bytes):
        raise InputError(f"The content of {name} is {type(content).__name__}. Give the file's bytes.")
    with tempfile.TemporaryDirectory(prefix="raykiln-serve-") as scratch:
        source = Path(scratch, "input" + "".join(Path(name).suffixes))
        target = Path(scratch, f"out{model.ending_for(source)}")
        source.write_bytes(content)
        (answer := model.predict(source, **options)).save(target)
        return {"file": Path(name).stem + target.suffix, "content": target.read_bytes(), **answer.summary()}


def as_model(kind: Kind, loaded: Any) -> Model:
    """A kind that has no model class predicts as it does in the registry."""
    if isinstance(loaded, Model):
        return loaded
    if kind.serve is None:
        raise InputError(
            f"The model of {kind.name} cannot predict, as the kind has no `model`. Use raykiln.load_model."
        )
    return _FromServed(kind.name, serve(kind, loaded))


class _FromServed(Model):
    def __init__(self, kind: str, served: Served) -> None:
        self._kind, self._served = kind, served

    @property
    def predict(self) -> Callable[..., Any]:
        """With the parameters in its signature, where the commands look for the keys."""
        served = self._served

        def predict(batch: Any, **params: Any) -> Any:
            return served.predict(batch, **served.params | params)

        keys = (
            Parameter(key, Parameter.KEYWORD_ONLY, default=each, annotation=type(each))
            for key, each in served.params.items()
        )
        predict.__signature__ = Signature([Parameter("batch", Parameter.POSITIONAL_ONLY), *keys])  # type: ignore[attr-defined]
        return predict

    def evaluate(self, batches: Any = ()) -> NoReturn:
        raise InputError(f"The model of {self._kind} cannot be scored, as the kind has no `model`. Ask its author.")

    def save(self, folder: Store) -> NoReturn:
        raise TypeError("The kind's `export` saves it.")

    @classmethod
    def load(cls, folder: Store) -> NoReturn:
        raise TypeError("The kind's `load_model` loads it.")
