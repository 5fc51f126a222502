"""`raykiln mesh ...`"""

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

app = typer.Typer(no_args_is_help=True)


@app.callback()
def mesh() -> None:
    """Look at meshes, make some, and use a trained surrogate."""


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
def predict(
    run: RunName,
    file: MeshFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.vtu", help="Write the fields here.")
    ] = None,
    condition: ConditionWords = None,
    sample: Annotated[int, typer.Option(min=0, help="Which mesh, in a file that holds several.")] = 0,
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
    prediction = surrogate.predict(file, conditions, sample=sample, blocks=block or (), extrapolate=extrapolate)
    for warning in prediction.warnings:
        note(f"warning: {warning}")
    if output:
        prediction.save(output, overwrite=overwrite)
    _print(prediction.summary() | ({"output": str(output)} if output else {}), as_json)


@app.command("eval")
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
    from raykiln.kinds.mesh.data.cases import refuse_pieces, without_companions
    from raykiln.kinds.mesh.data.conditions import read_conditions

    files = without_companions(files)
    refuse_pieces(files)
    conditions, surrogate = _parse_conditions(condition), _load(run, storage)
    names, meshes = list(surrogate.description.schema.conditions), map(Path.absolute, files)
    table = read_conditions(conditions_file, names, meshes, encoding, delimiter) if conditions_file else {}
    given = {path: table.get(path.absolute(), {}) | conditions for path in files}
    _print(surrogate.evaluate(given, blocks=block or (), extrapolate=extrapolate), as_json)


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

    import torch

    from raykiln.kinds.mesh.trained import load_model

    surrogate = load_model(folder)
    if torch.cuda.is_available():
        surrogate.model.cuda()
    return surrogate
