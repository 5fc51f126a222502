"""A model refuses what it cannot know, and its commands spare the user's files and memory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import pyvista
from typer.testing import CliRunner

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.kinds.mesh import commands
from raykiln.kinds.mesh.data.schema import Ranges, Schema
from raykiln.kinds.mesh.files.mesh import polygons
from raykiln.kinds.mesh.model.transolver import Transolver
from raykiln.kinds.mesh.trained import Description, Surrogate, load_model, serve
from raykiln.kinds.mesh.training import preflight
from raykiln.runs.folder import RunFolder
from raykiln.storage.store import Store
from support.meshes import ellipsoid, save
from support.solver_files import index

RELEASED = Path(__file__).parents[2] / "fixtures/format-1"


def body(length=1.0, scale=1.0, shift=0.0, heat=1.0, reynolds=2e6):
    shape = ellipsoid(60, (length, 0.7, 0.5))
    fields = {"cp": shape["cp"], "heat": heat * (300 + 200 * shape["normals"][:, 0])}
    grid = polygons(shape.points * scale + [shift, 0, 0], shape.regular_faces, fields)
    grid.field_data.update({"reynolds": [reynolds], "mach": [0.3]})
    return grid


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    for number, (length, reynolds) in enumerate([(0.8, 1e6), (1.0, 3e6), (1.2, 2e6), (1.5, 5e6)]):
        save(body(length, reynolds=reynolds), folder / f"{number}.vtu")
    data = {"train": folder, "inputs": "heat", "targets": "cp", "conditions": ["reynolds", "mach"]}
    job = load_job({"kind": "mesh.transolver", "data": data, "model": {"width": 8, "layers": 1}}).job
    return Description.of(job, preflight(job, 1, Store(folder / "cache")).data)


@pytest.fixture(params=["with ranges", "with means and spreads only"])
def surrogate(request, description, tmp_path):
    description.write(Store(tmp_path))
    if request.param != "with ranges":
        values = json.loads((tmp_path / "model.json").read_text())
        del values["ranges"], values["blocks"]
        (tmp_path / "model.json").write_text(json.dumps(values))
    return Surrogate(Transolver(description.shape), Description.read(Store(tmp_path)))


@pytest.fixture
def run_command(description, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "_load", lambda *_: Surrogate(Transolver(description.shape), description))
    return lambda *words: CliRunner().invoke(commands.app, list(map(str, words)), catch_exceptions=False)


def arrays(grid):
    given = {"points": grid.points, "heat": grid["heat"][:, None]}
    return given | {name: np.array([grid.field_data[name]]) for name in ("reynolds", "mach")}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"scale": 1000}, "the coordinates"),
        ({"scale": 0.001}, "the coordinates"),
        ({"scale": 0.1}, "the coordinates"),
        ({"shift": 30}, "the coordinates"),
        ({"heat": 1000}, "'heat'"),
        ({"heat": 0.001}, "'heat'"),
        ({"reynolds": 1e8}, "'reynolds'"),
        ({"reynolds": 2}, "'reynolds'"),
    ],
)
def test_input_far_outside_training_is_refused_unless_asked_for(surrogate, tmp_path, changes, name):
    path, served = save(body(**changes), tmp_path / "a.vtu"), serve(surrogate)
    for call in (
        surrogate.predict,
        lambda _: surrogate.evaluate({path: {}}),
        lambda _: served.predict(arrays(body(**changes))),
    ):
        with pytest.raises(InputError, match=f"far outside.*: {name} (is|are) .*, and training had .*extrapolate"):
            call(path)
    prediction = surrogate.predict(path, extrapolate=True)
    assert name in prediction.warnings[0]
    assert served.predict(arrays(body(**changes)), extrapolate=True)["cp"] == pytest.approx(prediction.values)


def test_input_near_training_is_predicted_and_a_condition_that_never_varied_must_not(surrogate, tmp_path):
    for changes in ({"length": 0.6, "reynolds": 5e5}, {"length": 2, "heat": 1.3, "reynolds": 7e6, "shift": 0.3}):
        assert not surrogate.predict(save(body(**changes), tmp_path / "a.vtu")).warnings
    with pytest.raises(InputError, match=r"'mach' is 0\.9, and training had 0\.3"):
        surrogate.predict(tmp_path / "a.vtu", {"mach": 0.9})
    served = serve(surrogate)
    assert served.predict(served.example, **served.params)["cp"].shape == (2, 1)
    with pytest.raises(InputError, match="heat has NaN"):
        served.predict(served.example | {"heat": np.full((2, 1), np.nan)})


@pytest.mark.parametrize(("values", "near", "far"), [(np.linspace(0.1, 10, 9), 0.005, 600), ([1e6, 5e6], 3e5, 2)])
def test_a_range_that_nearly_reaches_zero_takes_values_nearer_to_it(values, near, far):
    mean, spread = [0, 0, 0, np.mean(values)], [0.5, 0.5, 0.5, np.std(values)]
    schema, corners = Schema("point", 3, {}, {}, {"a": 1}, mean, spread), np.array([[-1.0] * 3, [1.0] * 3])
    ends = np.stack([np.column_stack([corners, [value] * 2]) for value in values])
    for ranges in (Ranges.measured(schema, ends), Ranges.estimated(schema)):
        assert not any(list(ranges.excesses(corners, {"a": np.array([[each]])})) for each in (*values, near))
        assert list(ranges.excesses(corners, {"a": np.array([[far]])}))


def test_eval_scores_a_mesh_in_pieces_once(run_command, tmp_path):
    halves = [save(body().extract_cells(range(58 * n, 58 * n + 58)), tmp_path / f"a_{n}.vtu") for n in (0, 1)]
    whole = index(tmp_path / "a.pvtu", "PUnstructuredGrid", '<Piece Source="a_0.vtu"/><Piece Source="a_1.vtu"/>')
    options = ("--condition", "mach=0.3", "--condition", "reynolds=2e6", "--json")
    assert json.loads(run_command("eval", "run", whole, *halves, *options).stdout)["samples"] == 1
    with pytest.raises(InputError, match="are pieces of one mesh"):
        run_command("eval", "run", *halves, *options)


def test_eval_takes_conditions_from_a_table(run_command, tmp_path):
    path = save(body(), tmp_path / "a.vtu")
    (tmp_path / "runs.csv").write_bytes("file,°C;K,reynolds\na,20,4e6\n".encode("cp1252"))
    table = ("--conditions-file", "runs.csv", "--delimiter", ",", "--encoding")
    from_table, given, own = (
        json.loads(run_command("eval", "run", path, "--json", *options).stdout)
        for options in ((*table, "cp1252"), ("--condition", "reynolds=4e6"), ())
    )
    assert from_table == given != own
    assert run_command("eval", "run", path, *table, "ansi-ish").exit_code == 2


def test_the_refusal_gives_both_ranges(run_command, tmp_path):
    path = save(body(scale=1000), tmp_path / "a.vtu")
    for verb in ("predict", "eval"):
        with pytest.raises(InputError, match=r"a\.vtu .* are \[x -1000 to 1000, .* had \[x -1\.5 to 1\.5, "):
            run_command(verb, "run", path)
        assert run_command(verb, "run", path, "--extrapolate").exit_code == 0


def test_a_released_model_takes_its_own_data_and_refuses_millimetres(tmp_path):
    shutil.copytree(RELEASED / "runs/a21e67d4e6", tmp_path / "run")
    surrogate, own = load_model(RunFolder(Store(tmp_path / "run"))), dict(np.load(RELEASED / "data/0.npz"))
    assert all(not surrogate.predict(path).warnings for path in (RELEASED / "data").glob("*.npz"))
    np.savez(tmp_path / "a.npz", **own | {"points": own["points"] * 1000})
    with pytest.raises(InputError, match="far outside"):
        surrogate.predict(tmp_path / "a.npz")


def test_predict_replaces_a_file_only_when_asked_and_its_input_never(run_command, tmp_path):
    source, results = save(body(), tmp_path / "a.vtu"), save(body(1.1), tmp_path / "results.vtu")
    series = index(tmp_path / "a.pvd", "Collection", '<DataSet timestep="0" file="a.vtu"/>')
    (tmp_path / "link.vtu").symlink_to(source)
    before = source.read_bytes(), results.read_bytes()
    with pytest.raises(InputError, match=r"results\.vtu exists.*--overwrite"):
        run_command("predict", "run", source, "-o", results)
    prediction = commands._load("run", None).predict(source)
    with pytest.raises(InputError, match="exists"):
        prediction.save(results)
    with pytest.raises(InputError, match="is the input"):
        prediction.save(tmp_path / "link.vtu", overwrite=True)
    with pytest.raises(InputError, match="is a part of the input"):
        run_command("predict", "run", series, "-o", source, "--overwrite")
    assert (source.read_bytes(), results.read_bytes()) == before
    run_command("predict", "run", source, "-o", results, "--overwrite")
    assert b"cp_error" in results.read_bytes()


def test_synth_replaces_only_its_own_files_and_only_when_asked(run_command, tmp_path):
    words = ("synth", "set", "--points", 20, "--train", 2, "--val", 0)
    run_command(*words)
    before = (tmp_path / "set/train/ellipsoid-0001.vtu").read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        run_command(*words, "--seed", 1)
    run_command(*words, "--seed", 1, "--overwrite")
    assert (tmp_path / "set/train/ellipsoid-0001.vtu").read_bytes() != before
    with pytest.raises(InputError, match="remove them"):
        run_command(*words, "--train", 1, "--overwrite")
    with pytest.raises(InputError, match="cannot be written"):
        run_command("synth", "set/train/ellipsoid-0001.vtu")


def test_synth_refuses_absurd_sizes_before_it_writes(run_command, tmp_path):
    for option in ("--points", "--train", "--val"):
        assert run_command("synth", "set", option, 10**10).exit_code == 2
    with pytest.raises(InputError, match=r"1,000,008 meshes of 5,000,000 points need about .* GB"):
        run_command("synth", "set", "--points", 5 * 10**6, "--train", 10**6)
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize(
    "changes",
    [
        *({f"model.{key}": 10**9} for key in ("width", "layers", "heads", "slices", "mlp_ratio")),
        {"model.width": 60_000, "model.layers": 1000},
        {"train.tile": 10**15},
        {"data.inputs": [f"field{number}" for number in range(1001)]},
    ],
    ids=lambda changes: "+".join(changes),
)
def test_absurd_settings_are_refused(changes):
    job = {"kind": "mesh.transolver", "data": {"train": RELEASED / "data/*.npz", "targets": "cp"}}
    with pytest.raises(InputError, match=next(iter(changes))):
        raykiln.check(job, changes)


def test_many_meshes_become_a_file_each_with_their_own_conditions(description, tmp_path):
    surrogate, given = Surrogate(Transolver(description.shape), description), {"b": 4e6, "a": 1.5e6}
    for name in given:
        (tmp_path / name).mkdir()
        save(body(), tmp_path / name / "wing.vtu")
    (table := tmp_path / "flows.csv").write_text("file,reynolds\na/wing,1.5e6\nb/wing,4e6\n")
    files, output = [tmp_path / name / "wing.vtu" for name in given], tmp_path / "out"
    written = raykiln.predict(surrogate, files, output, conditions_file=str(table))["files"]
    assert [each["output"] for each in written] == [str(output / name / "wing.vtu") for name in given]
    alone = [surrogate.predict(file, {"reynolds": each}) for file, each in zip(files, given.values(), strict=True)]
    for each, expected in zip(written, alone, strict=True):
        assert np.array_equal(pyvista.read(each["output"])["cp"], expected.values[:, 0])
    assert not np.array_equal(alone[0].values, alone[1].values)
    scores = raykiln.evaluate(surrogate, files, conditions_file=str(table))
    assert scores["rel_l2"] == pytest.approx(np.mean([each.summary()["rel_l2"] for each in alone]))

    before = {path: path.read_bytes() for path in tmp_path.rglob("*.vtu")}
    save(body(scale=1000), far := tmp_path / "far.vtu")
    for inputs, target, keys, message in [
        (files, output, {}, "exists"),
        (files, tmp_path, {"overwrite": True}, "is the input"),
        (files, tmp_path / "one.vtu", {}, "Name a folder"),
        ([*files, far], output, {"overwrite": True, "options": ["conditions.reynolds=2e6"]}, "add extrapolate=True"),
    ]:
        with pytest.raises(InputError, match=message):
            raykiln.predict(surrogate, inputs, target, **keys)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.vtu") if path != far} == before


def test_the_first_of_a_files_several_meshes_comes_with_a_warning(tmp_path):
    surrogate, one = raykiln.load_model(RELEASED / "exports/mesh"), np.load(RELEASED / "data/0.npz")
    np.savez(path := tmp_path / "two.npz", **{name: np.stack([each, each]) for name, each in one.items()})
    assert "several meshes" in " ".join(surrogate.predict(path).warnings)
    assert surrogate.predict(path, sample=0).warnings == surrogate.predict(RELEASED / "data/0.npz").warnings == ()
