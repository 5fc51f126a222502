import numpy as np
import pytest
import safetensors.numpy
import simulations
import torch
from scipy.interpolate import BSpline

import raykiln
from raykiln.kinds.table.kan.layers import Kan, MetaLayer, PlainLayer, basis, summed
from raykiln.kinds.table.linear_start import shares_of
from raykiln.kinds.table.outliers import far_out
from support.table_runs import refusal, run_on, with_cell

QUICK = {"smoothing": [0.005], "repeats": 2, "steps": 250}


def awake(network):
    """Its last layer starts at 0, which would hide most faults."""
    for each in network.parameters():
        each.data += 0.2 * torch.randn_like(each)
    return network


def test_the_basis_has_the_known_values():
    assert basis(torch.tensor(0.0), 5).tolist() == pytest.approx(np.array([0, 0, 1, 23, 23, 1, 0, 0]) / 48, abs=1e-7)
    assert basis(torch.tensor(-1.0), 5).tolist() == pytest.approx(np.array([1, 4, 1, 0, 0, 0, 0, 0]) / 6, abs=1e-7)


@pytest.mark.parametrize("grid", [1, 5, 12])
def test_the_basis_is_scipys_and_sums_to_one_with_its_ends(grid):
    x = np.linspace(-1, 1, 101)
    found = basis(torch.tensor(x), grid).numpy()
    assert found == pytest.approx(
        BSpline.design_matrix(x, np.arange(-3, grid + 4) * 2 / grid - 1, 3).toarray(), abs=1e-12
    )
    assert found.sum(1) == pytest.approx(1)


@pytest.mark.parametrize(("code", "count"), [(1, 866), (4, 1490), (None, 1296)])
def test_the_parameters_are_as_many_as_the_formula_says(code, count):
    assert sum(each.numel() for each in Kan([8, 16, 1], 5, code).parameters()) == count


def test_the_default_code_saves_parameters_from_the_documented_size():
    def saves(edges):
        meta, plain = (
            sum(map(torch.numel, each.parameters())) for each in (MetaLayer(edges, 1, 5, 3), PlainLayer(edges, 1, 5))
        )
        return meta < plain

    assert [saves(70), saves(71)] == [False, True]


def test_chunks_change_neither_outputs_nor_gradients():
    torch.manual_seed(0)
    layer, x, found = MetaLayer(6, 10, 5, 2).double(), torch.rand(7, 6, dtype=torch.float64, requires_grad=True), []
    for layer.units_at_once in (10, 3):
        outputs = layer(x)
        found.append(
            [outputs, *torch.autograd.grad(outputs.square().sum() + layer.roughness(), [x, *layer.parameters()])]
        )
    torch.testing.assert_close(*found)


def test_a_wide_layer_keeps_fewer_numbers_for_its_backward_pass_than_a_plain_one_holds():
    layer, kept = MetaLayer(256, 256, 5, 3), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.setdefault(each.data_ptr(), each), lambda each: each
    ):
        layer(torch.rand(4, 256))
    assert sum(each.numel() for each in kept.values()) < 4 * 256 * 256


def test_equal_codes_give_equal_curves():
    layer = MetaLayer(3, 2, 5, 1)
    layer.codes.data[1, 2] = layer.codes.data[0, 0]
    edges = layer.plain_edges()
    assert torch.allclose(edges[1, 2], edges[0, 0]) and not torch.allclose(edges[0, 1], edges[0, 0])


@pytest.mark.parametrize("hidden", [[4], [4, 3], [3, 2, 4]])
def test_one_ordinary_kan_gives_the_weighted_sum_of_centred_metakans(hidden):
    torch.manual_seed(0)
    x = torch.cat([2 * torch.rand(30, 2) - 1, torch.rand(30, 1).sub(0.8).sign()], dim=1)
    networks = [awake(Kan([3, *hidden, 2], 5, 2)) for _ in range(2)]
    for each in networks:
        each.centre_flags(x)
    plain = Kan([3, *(2 * each for each in hidden), 2], 5)
    for layer, edges in zip(plain.layers, summed(networks, [0.25, 0.75]), strict=True):
        layer.load_state_dict({"weight": edges})
    torch.testing.assert_close(plain(x), 0.25 * networks[0](x) + 0.75 * networks[1](x), atol=1e-5, rtol=1e-4)


def test_corrections_that_are_noise_are_left_out_and_one_that_helps_is_kept():
    torch.manual_seed(0)
    errors, noise = torch.randn(300), list(0.05 * torch.randn(8, 300))

    def losses(correction):
        return (errors - correction) ** 2

    assert not any(shares_of(noise, losses))
    assert shares_of([*noise, errors / 2], losses)[-1] == 1


def test_a_typo_is_far_out_and_a_heavy_tail_is_not():
    draw = np.random.default_rng(0)
    assert np.flatnonzero(far_out(np.r_[draw.normal(50, 10, 500), 5000, -9999])).tolist() == [500, 501]
    assert far_out(np.r_[draw.normal(50, 10, 300), [99999] * 9]).sum() == 9
    assert not any(far_out(draw.lognormal(0, 2, 1000) * (draw.random(1000) < 0.2)).any() for _ in range(20))


def test_the_export_is_what_the_manual_says_and_has_learned_the_formula(tmp_path):
    new = simulations.formula(200, 1)
    run = run_on(tmp_path, "table.kan", {"train": simulations.formula(500, 0), "test": new, "target": "f"}, **QUICK)
    assert run.result["test_rmse"] < run.result["baselines"]["boosting"]["test_rmse"] / 2
    arrays = safetensors.numpy.load_file(raykiln.export(run, tmp_path / "export") / "model.safetensors")
    preprocessor = raykiln.load_model(run).preprocessor
    x = preprocessor.x(new)
    units = np.column_stack(
        [np.interp(each, knots, np.linspace(-1, 1, 17)) for each, knots in zip(x.T, arrays["start.knots"], strict=True)]
    )
    for layer in range(2):
        splines = [
            np.nan_to_num(BSpline.basis_element(-1 + 0.4 * (j - 1 + np.arange(-2, 3)), extrapolate=False)(units))
            for j in range(8)
        ]
        units = np.einsum("fri,uif->ru", [units / (1 + np.exp(-units)), *splines], arrays[f"kan.layers.{layer}.weight"])
    by_hand = preprocessor.predictions(
        units + x.clip(*arrays["start.knots"].T[[0, -1]]) @ arrays["start.weight"].T + arrays["start.bias"]
    )
    assert raykiln.predict(run, new).to_numpy() == pytest.approx(by_hand.to_numpy(), abs=1e-4)
    [along_x] = (each for each in run.folder.artifacts.read_json("curves.json") if each["input"] == "x")
    assert along_x["values"][np.argmax(along_x["means"]["prediction"])] == pytest.approx(0.5, abs=0.1)
    assert "The effect of x" in run.report.read_text()


def test_a_noisy_table_gets_the_linear_model_which_reads_gaps_and_new_categories(tmp_path):
    rows = simulations.noisy_line(300, 0).drop(columns="label").assign(site=["a", "b", "c"] * 100)
    run = run_on(tmp_path, "table.kan", {"train": with_cell(rows, 4, "x1", None), "target": "y"}, **QUICK)
    assert run.result["networks"] == 0
    assert run.result["val_rmse"] == pytest.approx(run.result["baselines"]["linear"]["val_rmse"], rel=1e-5)
    assert np.isfinite(raykiln.predict(run, rows.head(3).assign(site="new", x0=np.nan))["prediction"]).all()
    with pytest.raises(raykiln.InputError, match="no column 'x0'"):
        raykiln.predict(run, rows.drop(columns="x0"))


@pytest.mark.parametrize("kind", ["table.kan", "table.controllable"])
def test_tables_that_cannot_be_learned_from_are_refused(tmp_path, kind):
    rows = simulations.formula(50, 0)
    assert "train.csv has 5 rows" in refusal(tmp_path, kind, {"train": rows.head(5), "target": "f"})
    assert "in every training row" in refusal(tmp_path, kind, {"train": rows.assign(f=3), "target": "f"})
    assert "train.csv" in refusal(tmp_path, kind, {"train": rows, "target": "g"})
    assert "train.csv:9" in refusal(tmp_path, kind, {"train": with_cell(rows, 7, "x", "#DIV/0!"), "target": "f"})
