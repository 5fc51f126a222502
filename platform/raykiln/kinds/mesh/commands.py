"""`raykiln mesh ...`"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raykiln.errors import InputError
from raykiln.runs.lookup import find_run_of
from raykiln.spec.values import Delimiter, known_encoding
from raykiln.terminal import AsJson, RunName, StorageOption, columns, command, note, say, say_json, show

if TYPE_CHECKING:
    from raykiln.kinds.mesh.trained import Surrogate

MeshFile = Annotated[Path, typer.Argument(metavar="FILE", help="A mesh file.")]
ConditionWords = Annotated[
    list[str] | None,
    typer.Option("--condition", metavar="NAME=VALUE", help="A condition of the sample, such as mach=0.8. Repeatable."),
]
BlockNames = Annotated[
    list[str] | None,
    typer.Option("--block", metavar="NAME", help="Read this block, zone or patch, by name or pattern. Repeatable."),
]
Extrapolate = Annotated[bool, typer.Option("--extrapolate", help="Accept input far outside the training range.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")]

_AS_OPTIONS = {
    "conditions.NAME=VALUE": "--condition NAME=VALUE",
    "extrapolate=True": "--extrapolate",
    "sample=N": "--sample N",
}

app = typer.Typer(no_args_is_help=True)


@app.callback()
def mesh() -> None:
    """Look at meshes, make some, and use a trained surrogate."""


def _reworded(message: str) -> str:
    """The model's advice names its keys, and these commands have options in their place."""
    for key, option in _AS_OPTIONS.items():
        message = message.replace(key, option)
    return message


@contextmanager
def _in_terms_of_options() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(*(replace(each, message=_reworded(each.message)) for each in error.problems)) from None


def _print(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        say_json(facts)
    else:
        say(columns((name.replace("_", " "), show(value) or "none") for name, value in facts.items()))


@app.command()
def inspect(
    file: MeshFile,
    coordinates: Annotated[str | None, typer.Option(help="The array of coordinates in a .npz or .h5 file.")] = None,
    block: BlockNames = None,
    as_json: AsJson = False,
) -> None:
    """Count a file's points and cells, and list its fields with their components."""
    from raykiln.kinds.mesh.files.reading import inspect_file

    facts = inspect_file(file, coordinates, block or ())
    if not as_json:
        facts["bounds"] = ", ".join(
            f"{axis} {low:.5g} to {high:.5g}" for axis, low, high in zip("xyz", *facts["bounds"], strict=True)
        )
        if unplaced := facts.pop("unplaced_arrays"):
            facts["arrays_of_an_unknown_shape"] = ", ".join(unplaced)
        for sort in ("blocks", "blocks_left_out"):
            if names := facts.pop(sort):
                facts[sort] = ", ".join(names)
        for sort in ("point_fields", "cell_fields", "conditions"):
            facts[sort] = ", ".join(name + f"[{size}]" * (size > 1) for name, size in facts[sort].items())
    _print(facts, as_json)


@app.command()
def synth(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Gets train/ and val/.")],
    points: Annotated[int, typer.Option(min=5, max=100_000_000, help="Points of each mesh.")] = 2000,
    train: Annotated[int, typer.Option(min=0, max=1_000_000, help="Training meshes.")] = 64,
    val: Annotated[int, typer.Option(min=0, max=1_000_000, help="Validation meshes.")] = 8,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the proportions.")] = 0,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write ellipsoids of random proportions, with their normals and exact potential-flow pressure."""
    from raykiln.kinds.mesh.data.synth import write_ellipsoids

    files = [str(path) for path in write_ellipsoids(folder, points, train, val, seed, overwrite=overwrite)]
    if as_json:
        say_json({"points": points, "train": files[:train], "val": files[train:]})
        return
    say(f"Wrote {train} training and {val} validation meshes of {points:,} points to {folder}.")
    run = command("run", "job.yaml", f"data.train={folder / 'train'}", f"data.val={folder / 'val'}")
    note(f"\nNext:\n  {command('init', 'mesh.transolver')} > job.yaml\n  {run}")


@app.command()
@_in_terms_of_options()
def predict(
    run: RunName,
    file: MeshFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.vtu", help="Write the fields here.")
    ] = None,
    condition: ConditionWords = None,
    sample: Annotated[int | None, typer.Option(min=0, help="Which mesh, in a file that holds several.")] = None,
    block: BlockNames = None,
    extrapolate: Extrapolate = False,
    overwrite: Overwrite = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Predict a mesh's fields, and its drag and lift if it is a surface."""
    from raykiln.kinds.mesh.prediction import require_output

    if output:
        require_output(output, file, overwrite=overwrite)
    conditions = _parse_conditions(condition)
    surrogate = _load(run, storage)
    prediction = surrogate.predict(file, conditions, sample=sample, blocks=block, extrapolate=extrapolate)
    for warning in prediction.warnings:
        note(f"warning: {_reworded(warning)}")
    if output:
        prediction.save(output, overwrite=overwrite)
    _print(prediction.summary() | ({"output": str(output)} if output else {}), as_json)


@app.command("eval")
@_in_terms_of_options()
def evaluate(
    run: RunName,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Meshes that have the targets.")],
    condition: ConditionWords = None,
    conditions_file: Annotated[Path | None, typer.Option(help="A CSV table of each file's conditions.")] = None,
    encoding: Annotated[str, typer.Option(parser=known_encoding, metavar="NAME", help="That table's.")] = "utf-8",
    delimiter: Annotated[Delimiter, typer.Option(metavar="CHARACTER", help="Between its cells.")] = "auto",
    block: BlockNames = None,
    extrapolate: Extrapolate = False,
    storage: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Score a run on other meshes, as its validation does."""
    conditions, surrogate = _parse_conditions(condition), _load(run, storage)
    scores = surrogate.evaluate(
        surrogate.inputs_among(files),
        conditions=conditions,
        blocks=block,
        extrapolate=extrapolate,
        conditions_file=str(conditions_file) if conditions_file else None,
        encoding=encoding,
        delimiter=delimiter,
    )
    _print(scores, as_json)


def _parse_conditions(words: list[str] | None) -> dict[str, list[float]]:
    conditions = {}
    for word in words or ():
        name, _, values = word.rpartition("=")
        try:
            conditions[name] = [float(value) for value in values.split(",")]
        except ValueError:
            name = ""
        if not name:
            raise InputError(f"{word!r} is not a condition. Write NAME=VALUE, as in mach=0.8 or wind=1,0,0.")
    return conditions


def _load(run: str, storage: str | None) -> "Surrogate":
    folder = find_run_of("mesh", run, storage)

    from raykiln.kinds.mesh.trained import load_model

    (surrogate := load_model(folder)).use_gpu()
    return surrogate
