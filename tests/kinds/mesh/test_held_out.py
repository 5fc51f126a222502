"""What is scored is not trained on, and each sample gets its own conditions."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.kinds.mesh.data.cases import DataSettings, table_conditions
from raykiln.kinds.mesh.data.conditions import read_conditions
from raykiln.kinds.mesh.data.layouts import Case
from raykiln.kinds.mesh.files.mesh import polygons
from raykiln.kinds.mesh.training import preflight
from raykiln.storage.store import Store
from support.meshes import ellipsoid, save

CASES = Path(__file__).parents[2] / "fixtures/cases"
WING = Path("/wing-001.vtu")


def body(number):
    return ellipsoid(60, (1 + number / 100, 0.7, 0.5))


def prepare(folder, **data):
    job = load_job({"kind": "mesh.transolver", "data": {"targets": "cp", **data}}).job
    return preflight(job, 1, Store(folder / "cache"))


def names(samples):
    return [sample.case.paths[0].stem for sample in samples]


def renumbered(grid):
    order = np.random.default_rng(0).permutation(grid.n_points)
    return polygons(grid.points[order], np.argsort(order)[grid.regular_faces], {"cp": grid["cp"][order]})


COPIES = {
    "renamed": lambda source, path: shutil.copyfile(source, path.with_suffix(".vtu")),
    "as text": lambda _, path: body(0).save(path.with_suffix(".vtk"), binary=False),
    "in float32": lambda _, path: np.savez(path, points=body(0).points.astype("f4"), cp=body(0)["cp"].astype("f4")),
    "renumbered": lambda _, path: save(renumbered(body(0)), path.with_suffix(".vtp")),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_of_a_validation_mesh_is_not_trained_on(tmp_path, how):
    val = save(body(0), tmp_path / "val.vtu")
    others = [save(body(number), tmp_path / f"train/{number}.vtu") for number in (1, 2)]
    COPIES[how](val, tmp_path / "train/copy")
    prepared = prepare(tmp_path, train=tmp_path / "train", val=val)
    assert (names(prepared.data.train), names(prepared.data.val)) == (["1", "2"], ["val"])
    assert prepared.data.schema == prepare(tmp_path, train=others, val=val).data.schema
    assert "train/copy" in prepared.plan.warnings[0]


def test_a_file_that_both_patterns_match_is_only_scored(tmp_path):
    paths = [save(body(number), tmp_path / f"{number}.vtu") for number in range(3)]
    assert names(prepare(tmp_path, train=paths, val=paths[1]).data.train) == ["0", "2"]
    with pytest.raises(InputError, match=r"data\.train: has only files that data\.val has too"):
        raykiln.check({"kind": "mesh.transolver", "data": {"train": paths, "val": paths, "targets": "cp"}})


def test_a_released_run_that_trained_on_a_validation_mesh_still_knows_its_data(tmp_path):
    paths = [save(body(number), tmp_path / f"{number}.vtu") for number in range(3)]
    prepared = prepare(tmp_path, train=paths, val=paths[1])
    # Release 0.1.0 kept all three for training, as today beside another validation mesh.
    released = replace(
        prepare(tmp_path, train=paths, val=save(body(9), tmp_path / "9.vtu")).data, val=prepared.data.val
    )
    assert prepared.former_fingerprint == released.fingerprint() != prepared.fingerprint


def test_copies_do_not_straddle_the_automatic_split_and_lookalikes_stay(tmp_path):
    x = np.arange(16) / 16
    # Shifted waves have one mean and spread. The middle one is held out.
    waves = np.stack([np.sin(2 * np.pi * (x - shift / 16)) for shift in (0, 2, 2, 3, 2)])
    np.savez(tmp_path / "a.npz", points=np.column_stack([x, x * x]), cp=waves)
    data = prepare(tmp_path, train=tmp_path / "a.npz").data
    assert np.array([each.read(range(16))[:, 3] for each in data.train + data.val]) == pytest.approx(
        waves[[0, 3, 2]], abs=1e-6
    )


def test_two_files_of_one_name_do_not_share_a_row(tmp_path):
    train, val = (save(body(number), tmp_path / part / "wing.vtu") for number, part in enumerate(("train", "val")))
    (table := tmp_path / "runs.csv").write_text("file,mach\nwing.vtu,0.8\n")
    data = {"train": train, "val": val, "targets": "cp", "conditions": "mach", "conditions_file": table}
    with pytest.raises(InputError, match=r"would share the row wing\.vtu.*train/wing\.vtu and val/wing\.vtu"):
        raykiln.check({"kind": "mesh.transolver", "data": data})


def test_an_exact_column_wins_and_another_case_counts_only_alone(tmp_path):
    def row(path, *wanted):
        return read_conditions(path, wanted, [WING])[WING]

    assert row(CASES / "conditions-T-and-t.csv", "T") == {"T": [300]}
    assert row(CASES / "conditions-T-and-t.csv", "t", "T") == {"t": [0.5], "T": [300]}
    assert row(CASES / "conditions-twice.csv", "Alpha") == {"Alpha": [2]}
    with pytest.raises(InputError, match=r"csv:1 has 'mach' more than once, as columns 2 \(mach\) and 4 \(mach\)"):
        row(CASES / "conditions-twice.csv", "mach")
    (table := tmp_path / "a.csv").write_text("file,t,Re,RE\nwing-001,1,2,3\n")
    assert row(table, "T", "t") == {"t": [1]}
    with pytest.raises(InputError, match=r"'re' more than once"):
        row(table, "re")


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (b"\xef\xbb\xbffile,mach\rwing-001.vtu,0.8\r", {}),
        (b'"file"\t"mach"\n"wing-001"\t"0.8"\n', {}),
        (b"file | mach | note\nwing-001 | 0.8\n", {}),
        (b"sep=;\nMach sweep, Mach 0.5 to 0.9\nfile;speed, m/s;mach\nwing-001;270,5;0.8\n", {}),
        (b'file,"a note;\nin two lines",mach\nwing-001,7,0.8\n', {}),
        (b"file,note (a;b),mach\nwing-001,7,0.8\n", {}),
        (b"file,mach,|U|\nwing-001,0.8,270\n", {}),
        (b"file,\tmach\nwing-001,\t0.8\n", {}),
        (b"Sweep of angle, mach\nfile;mach\nwing-001;0.8\n", {"delimiter": ";"}),
        ("file,°C,mach\nwing-001,7,0.8\n".encode("cp1252"), {"encoding": "cp1252"}),
        ("file,°C,mach\nwing-001,7,0.8\n".encode("utf-16"), {"encoding": "cp1252"}),
        ("file,mach\nwing-001,0.8\n".encode("utf-16-le"), {"encoding": "utf-16-le"}),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, keys):
    (table := tmp_path / "runs.csv").write_bytes(content)
    data = DataSettings(train=str(WING), targets="cp", conditions="mach", conditions_file=table, **keys)
    assert table_conditions([Case((WING,), "train")], data) == {WING: {"mach": [0.8]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            ("file,°C,mach\nwing-001,7,0.8\n".encode(encoding), r"is not UTF-8 text.*data\.encoding")
            for encoding in ("cp1252", "utf-16-be")
        ),
        ("file,mach\nwing-001,0.8\n".encode("utf-32"), r"csv:1 has zero bytes.*Save UTF-32 as UTF-8.*data\.encoding"),
        (b"", "has no column mach"),
        (b"file;mach\nwing-001;0,8\n", "csv:2 has '0,8' as mach"),
        (b"file,mach\nwing-001,0,8\n", "csv:2 has more cells than the header"),
        (b"file,mach\nwing-002,0.8\n", r"has no row for /wing-001\.vtu"),
    ],
)
def test_a_table_that_could_be_misread_names_the_cause(tmp_path, content, message):
    (table := tmp_path / "runs.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_conditions(table, ["mach"], [WING])


def test_a_delimiter_that_the_table_lacks_is_named_as_the_cause(tmp_path):
    (table := tmp_path / "runs.csv").write_text("file,mach\nwing-001,0.8\n")
    with pytest.raises(InputError, match=r"has no column mach.*data\.delimiter"):
        read_conditions(table, ["mach"], [WING], delimiter=";")
