"""A recording reads the same however it was saved, or is refused with the cause."""

import numpy as np
import pandas as pd
import pytest

from raykiln import sdk
from raykiln.kinds.robot.imitate.recordings import MOST_BYTES, MOST_RECORDINGS, read_recordings
from raykiln.kinds.robot.imitate.settings import Recordings

ACTIONS = "x", "y", "yaw"
PATH = {
    "time": [0, 0.5, 1],
    "hand_x": [0.127, 0.254, 0.381],
    "hand_y": [0, -0.254, 0],
    "hand_yaw": [0, np.pi / 2, np.pi],
}
HEADER = "time [s],hand_x [m],hand_y [m],hand_yaw [rad]"


def read(file, text=None, **keys):
    if text is not None:
        file.write_text(text, encoding="utf-8")
    return read_recordings(Recordings.model_validate({"files": str(file), **keys}), ACTIONS)


def assert_is_the_path(recording):
    assert recording.columns == {name: pytest.approx(values) for name, values in PATH.items()}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time [s],hand_x [mm],hand_y [cm],hand_yaw [deg]\n0,127,0,0\n0.5,254,-25.4,90\n1,381,0,180", {}),
        ("Time (ms);Hand X (in);Hand Y (m);Hand Yaw (°)\n0;5;0;0\n500;10;-0,254;90\n1000;15;0;180", {}),
        ("hand_yaw_deg,note,hand.y/mm,hand_x_mm,time_s\n0,a,0,127,7\n90,,-254,254,7.5\n-180,b,0,381,8", {}),
        (
            "time (seconds),tcp[0],hand_y (millimeters),hand_yaw (degrees)\n0,127,0,0\n0.5,254,-254,90\n1,381,0,180",
            {"units": {"length": "mm"}, "columns": {"hand_x": "tcp[0]"}},
        ),
        (
            "stamp,x,y [mm],rz\n1700000000000000000,127,0,0\n1700000000500000000,254,-254,90\n"
            "1700000001000000000,381,0,180",
            {
                "units": {"time": "ns", "length": "mm", "angle": "deg"},
                "columns": {"time": "stamp", "hand_x": "x", "hand_y": "y", "hand_yaw": "rz"},
            },
        ),
    ],
)
def test_units_and_spellings_give_one_path(tmp_path, text, keys):
    [recording] = read(tmp_path / "a.csv", text, **keys)
    assert_is_the_path(recording)


def test_arrays_read_as_a_table_does(tmp_path):
    np.savez(tmp_path / "a.npz", **PATH, camera=np.zeros((4, 4)))
    assert_is_the_path(*read(tmp_path / "a.npz", units={"time": "s", "length": "m", "angle": "rad"}))
    np.savez(tmp_path / "b.npz", **PATH | {"hand_x": np.zeros((3, 3))})
    with pytest.raises(sdk.InputError, match=r"hand_x is \(3, 3\)"):
        read(tmp_path / "b.npz")


def test_a_column_tells_recordings_apart(tmp_path):
    rows = pd.DataFrame(PATH).set_axis(HEADER.split(","), axis=1)
    pd.concat([rows.assign(episode=name) for name in ("1.1", "1.10")]).to_csv(tmp_path / "a.csv", index=False)
    recordings = read(tmp_path / "a.csv")
    assert [each.name for each in recordings] == ["a.csv, episode 1.1", "a.csv, episode 1.10"]
    assert_is_the_path(recordings[1])


@pytest.mark.parametrize(
    ("header", "keys", "message"),
    [
        (HEADER.replace("x [m]", "x"), {}, r"no unit for 'hand_x'.*'hand_x \[m\]'.*recordings.units.length"),
        (HEADER.replace(" [rad]", ""), {"units": {"length": "m"}}, "no unit for 'hand_yaw'.*recordings.units.angle"),
        (HEADER.replace("x [m]", "x [m/s]"), {}, r"'hand_x \[m/s\]', which is no length's unit"),
        (HEADER, {"units": {"length": "mm"}}, r"recordings.units.length: is mm, and .* 'hand_x \[m\]'"),
        (HEADER.replace("hand_y [m]", "hand_x_mm"), {}, "has both .* Choose one with recordings.columns.hand_x"),
        (HEADER.replace("hand_y [", "y ["), {}, "no column 'hand_y'.*recordings.columns.hand_y"),
        (HEADER, {"columns": {"object_x": "puck_x"}}, "no column 'puck_x'"),
        (f"{HEADER},object_x [m]", {}, "no column 'object_y'"),
        (f"{HEADER},object_y [m]", {}, "and no column 'object_x'"),
    ],
)
def test_a_header_that_leaves_doubt_is_refused(tmp_path, header, keys, message):
    rows = [",".join([digit] * len(header.split(","))) for digit in "01"]
    with pytest.raises(sdk.InputError, match=message):
        read(tmp_path / "a.csv", "\n".join([header, *rows]), **keys)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,0,0,0\n1,1,1,1\n0,2,2,2", r"a.csv:4 has '0.*' in column 'time \[s\]'. Times must rise"),
        ("0,0,0,0\n1,,1,1", r"a.csv:3 has an empty cell in column 'hand_x \[m\]'"),
        ("0,0,0,0", "a.csv has under two rows"),
    ],
)
def test_a_bad_row_is_named(tmp_path, rows, message):
    with pytest.raises(sdk.InputError, match=message):
        read(tmp_path / "a.csv", f"{HEADER}\n{rows}\n")


def test_too_much_is_refused(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(2 * MOST_BYTES)
    with pytest.raises(sdk.InputError, match="512 MiB, and the limit is 256"):
        read(tmp_path / "large.csv")
    rows = [f"{time},0,0,0,{episode}" for episode in range(MOST_RECORDINGS + 1) for time in (0, 1)]
    with pytest.raises(sdk.InputError, match="over 1,000 recordings"):
        read(tmp_path / "many.csv", "\n".join([f"{HEADER},episode", *rows]))
