"""Jobs of `pde.multipdenet`: their files, their checks, and their models."""

import re

import numpy as np
import pytest
from scipy.io import savemat

import raykiln
from raykiln.errors import InputError
from raykiln.kinds.pde.files import coarsened, read_stored
from raykiln.kinds.pde.settings import FileLayout

T, X = 0.05 * np.arange(7), np.arange(48) / 24
TINY = {"grid": 12, "model.width": 2, "model.layers": 1, "train.steps": 2, "train.batch": 2, "train.window": 1}
DRIFT = """
import numpy as np

def rate(u, d, speed):
    return -speed * d.x(u)

def start(random, x):
    return np.sin(6 * np.pi * (x + random.random()))
"""


def shocks(shifts=(0, 0.3, 0.7)):
    """Exact solutions of Burgers' equation with a viscosity of 0.1, by the Cole-Hopf transform."""
    fading, phases = np.exp(-0.1 * np.pi**2 * T)[:, None], np.pi * (X + np.array(shifts)[:, None, None])
    return 0.2 * np.pi * fading * np.sin(phases) / (1.3 + fading * np.cos(phases))


def job_on(file, **data):
    return {
        "kind": "pde.multipdenet",
        "equation": {"name": "burgers", "viscosity": 0.1},
        "data": {"train": str(file), **data},
    }


def saved(path, **arrays):
    savemat(path, arrays) if path.suffix == ".mat" else np.savez(path, **arrays)
    return path


U = shocks()
CLOSED = np.concatenate([U, U[..., :1]], -1)
FORMS = {
    "plain.npz": ({"u": U, "t": T, "x": X}, {}),
    "space first.mat": ({"usol": U.transpose(2, 1, 0), "tt": T, "x": X[:, None], "nu": 0.1}, {}),
    "both ends.npz": ({"u": CLOSED, "time": T, "x": np.linspace(0, 2, 49)}, {}),
    "both ends, bare.npz": ({"arr_0": CLOSED}, {"dt": 0.05}),
    "complex.mat": ({"u": U + 1e-17j, "t": T}, {}),
    "big-endian.npz": ({"u": U.astype(">f4"), "t": T.astype(">f4")}, {}),
    "a field axis.npz": ({"u": U[..., None], "t": T, "x": X}, {}),
    "named.npz": (
        {"speed": U.T, "other": 0 * U},
        {"dt": 0.05, "arrays": ["speed"], "axes": ["x", "time", "trajectory"]},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_trajectories_are_the_same_however_they_were_saved(tmp_path, name):
    arrays, layout = FORMS[name]
    stored = read_stored(saved(tmp_path / name, **arrays), ["u"], 1, FileLayout(**layout), None)
    assert stored.values[:, :, 0] == pytest.approx(U, abs=1e-6)
    assert (stored.dt, stored.length or (2,)) == (pytest.approx(0.05), pytest.approx((2,)))


def test_two_fields_are_found_apart_or_on_any_axis(tmp_path):
    both, lines = np.random.default_rng(0).random((3, 2, 8, 9)), {"t": T[:3], "x": X[:8], "y": X[:9]}
    forms = [{"v": both[:, 1], "u": both[:, 0]}, {"uv": np.moveaxis(both, 1, -1)}, {"uv": both.swapaxes(2, 3)}]
    for arrays in forms:
        stored = read_stored(saved(tmp_path / "flow.npz", **arrays, **lines), ["u", "v"], 2, FileLayout(), None)
        assert (stored.values == both[None]).all()


def test_a_grid_that_does_not_divide_the_files_is_read_between_its_points():
    assert coarsened(np.sin(np.pi * X), [20]) == pytest.approx(np.sin(np.pi * np.arange(20) / 10), abs=1e-5)


@pytest.mark.parametrize(
    ("arrays", "changes", "message"),
    [
        ({"u": U}, {}, "has no array t. Give the time between its snapshots as data.dt"),
        ({"u": U, "t": T}, {"step": 0.07}, "no multiple of that. Train with step=0.05"),
        ({"u": U, "t": T}, {"data.dt": 0.1}, "every 0.05, and data.dt is 0.1"),
        ({"u": U, "t": T**2}, {}, "does not rise in equal steps"),
        ({"u": U[..., :-1], "t": T, "x": X}, {}, "axes are not clear"),
        ({"u": np.ones((48, 48)), "t": X, "x": X}, {}, "List them as in data.axes"),
        ({"u": np.ones((2, 2, 7, 48)), "t": T}, {}, "axes are not clear"),
        ({"a": U, "b": U, "t": T}, {}, "as data.arrays"),
        ({"u": U * np.nan, "t": T}, {}, "not finite"),
        ({"u": U, "t": T, "x": X}, {"equation.length": 1}, "a domain of 2, and the equation's is 1"),
        ({"u": U, "t": T}, {"grid": 64}, r"has \[48\] points, and the grid has \[64\]"),
    ],
)
def test_a_file_that_does_not_fit_is_named_with_the_fix(tmp_path, arrays, changes, message):
    with pytest.raises(InputError, match=message) as error:
        raykiln.check(job_on(saved(tmp_path / "mine.npz", **arrays)), changes)
    assert "mine.npz" in str(error.value)


def test_data_that_does_not_follow_the_equation_gets_a_warning(tmp_path):
    job = job_on(saved(tmp_path / "mine.npz", u=U), dt=0.05)
    assert not raykiln.check(job).warnings
    assert "misses the changes in mine.npz" in raykiln.check(job, {"data.dt": 0.1}).warnings[0]


@pytest.mark.parametrize("name", ["burgers", "kdv", "burgers-2d", "gray-scott", "kolmogorov"])
def test_an_unstable_step_is_refused_and_both_of_the_named_cures_pass(name):
    job = {"kind": "pde.multipdenet", "equation": {"name": name}}
    assert raykiln.check(job).plan["micro_steps"] == 4
    with pytest.raises(InputError, match="is unstable") as error:
        raykiln.check(job, {"step": 100})
    shorter, more = re.findall(r"\w+=[\d.]*\d", str(error.value))
    assert raykiln.check(job, [shorter]).plan["step"] < 100
    assert raykiln.check(job, ["step=100", more]).plan["micro_steps"] > 4


def test_without_a_step_a_finer_grid_gets_the_micro_steps_that_it_needs():
    job = {"kind": "pde.multipdenet", "equation": {"name": "kdv"}, "grid": 128}
    assert raykiln.check(job).plan["micro_steps"] > 12


def test_a_warm_up_that_outlasts_the_run_is_refused():
    with pytest.raises(InputError, match="warmup_steps: is 2, and the run has 2 steps"):
        raykiln.check({"kind": "pde.multipdenet", "equation": {"name": "kdv"}}, TINY | {"optimizer.warmup_steps": 2})


def test_another_equations_coefficient_is_refused():
    with pytest.raises(InputError, match="kdv has dispersion"):
        raykiln.check({"kind": "pde.multipdenet", "equation": {"name": "kdv", "viscosity": 1}})


def test_a_model_rolls_out_from_any_snapshot_and_reads_its_own_output(tmp_path):
    run = raykiln.run(job_on(file := saved(tmp_path / "mine.npz", u=U, t=1 + T, x=X - 1)), TINY, local=True)
    assert run.result["val_rel_l2"] < 0.1
    raykiln.predict(run, file, tmp_path / "six.npz")
    raykiln.predict(run, file, tmp_path / "four.mat", steps=4)
    raykiln.predict(run, tmp_path / "four.mat", tmp_path / "rest.npz", steps=2, snapshot=-1)
    whole, rest = np.load(tmp_path / "six.npz"), np.load(tmp_path / "rest.npz")
    assert whole["u"] == pytest.approx(U[..., ::4], abs=0.1)
    assert (whole["t"], whole["x"]) == (pytest.approx(1 + T), pytest.approx(X[::4] - 1))
    assert (rest["u"], rest["t"]) == (pytest.approx(whole["u"][:, 4:], abs=1e-6), pytest.approx(1 + T[4:]))

    np.save(starts := tmp_path / "starts.npy", U[:, 0])
    with pytest.raises(InputError, match=r"starts.npy .* 3 starts, or one trajectory .* axes=\[trajectory,x\]"):
        raykiln.predict(run, starts, tmp_path / "three.npz")
    raykiln.predict(run, starts, tmp_path / "three.npz", axes=["trajectory", "x"])
    assert np.load(tmp_path / "three.npz")["u"] == pytest.approx(whole["u"], abs=1e-6)

    np.save(tmp_path / "wild.npy", 1000 * U[0, 0])
    assert raykiln.predict(run, tmp_path / "wild.npy", tmp_path / "wild.npz")["files"][0]["blow_ups"] == 1
    assert raykiln.evaluate(run, saved(tmp_path / "mixed.npz", u=U * [[[1]], [[1000]], [[1]]], t=T))["blow_ups"] == 1


def test_your_own_equation_is_learned_and_travels_with_the_model(tmp_path, monkeypatch):
    (code := tmp_path / "drift.py").write_text(DRIFT)
    equation = {"function": f"{code}:rate", "start": f"{code}:start", "params": {"speed": 1}, "conserved": True}
    data = {"trajectories": 1, "val_trajectories": 1, "snapshots": 6, "fine_grid": 24}
    job = {"kind": "pde.multipdenet", "equation": equation, "data": data, "step": 0.05, "micro_steps": 2}
    run = raykiln.run(job, TINY | {"model.parts": "stencils", "train.steps": 40, "optimizer.lr": 0.05}, local=True)
    assert run.result["val_rel_l2"] < 0.2 * run.result["baselines"]["coarse"]["val_rel_l2"]
    assert run.result["baselines"]["spectral"]["val_rel_l2"] < 1e-5

    export = raykiln.export(run, tmp_path / "export")
    code.unlink()
    x = np.arange(24) / 24
    drifting = saved(tmp_path / "drifting.npz", u=np.sin(6 * np.pi * (x - T[:, None])), t=T)
    assert raykiln.evaluate(export, drifting)["rel_l2"] < 0.1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("d.y(u)", "no y in one dimension"),
        ("u, u", "2 rates for 1 fields"),
        ("v", "NameError"),
        ("np.sin(u)", "torch.sin"),
    ],
)
def test_a_mistake_in_your_own_equation_is_found_before_the_run(tmp_path, body, message):
    (code := tmp_path / "wrong.py").write_text(f"import numpy as np\ndef rate(u, d):\n    return {body}\n")
    with pytest.raises(InputError, match=f"equation.function.*{message}"):
        raykiln.check({"kind": "pde.multipdenet", "equation": {"function": f"{code}:rate"}}, deep=True)


@pytest.mark.parametrize("arrays", [{"u": U[:, :1]}, {"u": U[:, :1], "t": T[:1]}, {"u": U[:, 0], "t": 0.0, "x": X}])
def test_several_starts_stay_several(tmp_path, arrays):
    stored = read_stored(saved(tmp_path / "starts.npz", **arrays), ["u"], 1, FileLayout(), None)
    assert (stored.values[:, :, 0] == U[:, :1]).all() and not stored.guessed_axes


def test_an_axis_that_is_only_taken_for_the_time_is_noted_and_a_field_may_be_called_t(tmp_path):
    assert read_stored(saved(tmp_path / "a.npz", T=U[0]), ["T"], 1, FileLayout(), None).guessed_axes == ("time", "x")


@pytest.mark.parametrize("indexing", ["ij", "xy"])
def test_a_mesh_of_coordinates_says_which_axis_is_x(tmp_path, indexing):
    x, y = np.meshgrid(X[:8], X[:8], indexing=indexing)
    stored = read_stored(saved(tmp_path / "a.npz", u=[x + 2 * y] * 3, X=x, Y=y, dt=0.5), ["u"], 2, FileLayout(), None)
    assert stored.values[0, 0, 0] == pytest.approx(X[:8, None] + 2 * X[:8])
    assert (stored.dt, stored.length) == (0.5, pytest.approx((1 / 3, 1 / 3)))
