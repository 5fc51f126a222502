"""`image.field`: its regulariser, its inputs and its answers."""

import math

import drawings
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from skimage.restoration import inpaint_biharmonic

import raykiln
from raykiln.checks.job import load_job
from raykiln.errors import InputError
from raykiln.kinds.image.field import biharmonic, trials
from raykiln.kinds.image.field.network import RIM, Field, Grids, Kernel
from raykiln.kinds.image.field.samples import Samples, preflight
from raykiln.kinds.image.field.settings import FieldOptimizer, FieldSettings, Kar
from raykiln.kinds.image.pixels import Pixels, read_pixels, write_pixels

PICTURE, MASK = drawings.still_life(32)[4:28], drawings.holes((24, 32), 0, 0.5)
QUICK = {"model.finest": 1, "kar.weight": 0.1, "train.steps": 3}
PLACES = torch.stack(torch.meshgrid(*[torch.arange(14.0).double()] * 2, indexing="ij"))


def job_on(folder, **files):
    """Each key's file is named by its ending, as in image_png=array."""
    data = {}
    for name, content in files.items():
        key, ending = name.split("_")
        data[key] = str(file := folder / f"{key}.{ending}")
        save = {"npy": np.save, "csv": lambda file, rows: rows.to_csv(file, index=False)}.get(ending)
        save(file, content) if save else write_pixels(file, Pixels(np.atleast_3d(content)))
    return {"kind": "image.field", "data": data}


def observed_in(job):
    return preflight(load_job(job).job, 1, None).data


def samples_of(image, observed):
    return Samples(observed.shape, np.argwhere(observed), np.atleast_3d(image)[observed].astype(np.float32))


def test_a_pixels_weights_add_up_to_one_and_leave_itself_out():
    kernel, field = Kernel(True, 1, 0).double(), torch.randn(1, 14, 14).double()
    assert torch.allclose(kernel(field, PLACES / 7).sum(0), torch.ones(6, 6).double())
    slopes = torch.autograd.functional.jacobian(lambda each: kernel.residuals(each, PLACES / 7)[0][0, 2, 2], field)[0]
    assert slopes[2 + RIM, 2 + RIM] == pytest.approx(1)
    assert (slopes < 0).sum() == (slopes[1 + RIM : 4 + RIM, 1 + RIM : 4 + RIM] < 0).sum() == 8
    assert Kernel(True, 1, 1).double().penalty(torch.full_like(field, 3), PLACES) == 0


def test_with_fixed_weights_a_ramp_has_no_residual_and_a_parabola_the_known_one():
    kernel, (rows, columns) = Kernel(False, 0, 0), PLACES[:, None]
    assert kernel.residuals(3 * rows - 2 * columns, PLACES)[0].abs().max() < 1e-12
    assert kernel.residuals(columns**2, PLACES)[0].numpy() == pytest.approx(-(1 + 2 / math.e) / (2 + 2 / math.e))


def test_steering_puts_the_weight_along_an_edge():
    weights = Kernel(False, 1, 0)((PLACES[1:] > 6).double(), PLACES)[:, 2, 2]
    assert weights[[1, 5]].sum() > 0.9


def test_without_the_regulariser_it_trains_exactly_as_the_plain_network():
    def trained(loss):
        torch.manual_seed(0)
        field = Field((24, 32), 3, FieldSettings(finest=1), Kar(weight=0)).double()
        optimizer = torch.optim.Adam(field.parameters(), 0.02)
        for _ in range(5):
            optimizer.zero_grad()
            loss(field).backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(field.parameters())

    places, values = torch.tensor(np.argwhere(MASK)), torch.tensor(PICTURE[MASK > 0] / 255)
    plain = trained(lambda field: (field.at(places.double()).T - values).square().mean())
    assert torch.allclose(trained(lambda field: field(0, 24, places, values, len(values))), plain, rtol=0, atol=1e-10)


def test_the_similarity_stays_put_while_the_field_is_flat_and_learns_once_it_is_not():
    torch.manual_seed(0)
    field = Field((24, 32), 3, FieldSettings(finest=1), Kar(weight=0.1))
    optimizer, moves = trials.optimizer_of(field, FieldOptimizer()), []
    places, values = torch.tensor(np.argwhere(MASK)), torch.tensor(PICTURE[MASK > 0] / 64 - 2).float()
    for _ in range(20):
        before = torch.nn.utils.parameters_to_vector(field.kernel.parameters())
        optimizer.zero_grad()
        field(0, 24, places, values, len(values)).backward()
        optimizer.step()
        moves.append((torch.nn.utils.parameters_to_vector(field.kernel.parameters()) - before).abs().max().item())
    assert moves[0] < 1e-4 and moves[-1] > 5e-3


def test_a_hash_table_interpolates_its_corners_rows():
    grids = Grids((8, 8), 1, 1, rows=16).double()
    table, corners = grids.levels[0][0], [(row ^ 2654435761 * column) % 16 for row in (2, 3) for column in (5, 6)]
    expected = table[corners] @ torch.tensor([0.75 * 0.5, 0.75 * 0.5, 0.25 * 0.5, 0.25 * 0.5]).double()
    assert torch.isclose(grids((2 * torch.tensor([[2.25, 5.5]]).double() + 1) / 8 - 1)[0, 0], expected, atol=1e-15)


def test_biharmonic_inpainting_gives_the_known_figure(test_data):
    files = {"image": "camera_128.png", "mask": "mask_128_half.png", "test": "camera_128.png"}
    data = observed_in(
        {"kind": "image.field", "data": {key: str(test_data / "images" / each) for key, each in files.items()}}
    )
    found = data.scale.actual(biharmonic.biharmonic(data.samples, data.test.places, 0))
    assert data.scale.psnr(found, data.test.values) == pytest.approx(25.49, abs=0.01)


def test_its_tiles_give_what_one_solve_does(monkeypatch):
    monkeypatch.setattr(biharmonic, "_TILE", 10)
    monkeypatch.setattr(biharmonic, "_RIM", 8)
    image = np.random.default_rng(0).integers(0, 2, (24, 32)).astype(float)
    found = biharmonic.biharmonic(samples_of(image, MASK > 0), np.argwhere(MASK == 0), 0)
    assert found[:, 0] == pytest.approx(inpaint_biharmonic(image, MASK == 0)[MASK == 0], abs=0.01)


@pytest.mark.parametrize(("holes", "width"), [({"share": 0.5}, 1), ({"share": 0.02}, 1), ({"blocks": 9}, 13)])
def test_a_large_images_trials_hold_back_points_like_its_holes_and_never_fit_them(holes, width):
    observed = drawings.holes((300, 400), 0, **holes) > 0
    samples = samples_of(np.arange(observed.size).reshape(observed.shape), observed)
    assert trials.hole_width(samples) == width
    fitted, scored = trials.mosaic(samples, held := trials.held_back(samples, 0.1, width), width)
    assert held.mean() == pytest.approx(0.1, abs=0.01) and max(fitted.size) <= 160
    assert np.isin(scored.values, samples.values[held]).all() and not np.isin(fitted.values, samples.values[held]).any()
    beside = (np.diff(fitted.places, axis=0) == (0, 1)).all(1)
    assert np.mean(np.diff(fitted.values[:, 0])[beside] == 1) > 0.95


def test_what_lies_under_the_mask_changes_no_weight_nor_does_the_number_of_bands(tmp_path):
    def weights(hidden, changes=(), **mask):
        job = job_on(tmp_path, image_npy=np.where(MASK > 0, PICTURE[..., 0] * 3.0, hidden), **mask)
        return raykiln.run(job, QUICK | dict(changes), local=True)

    runs = weights(1e9, mask_png=MASK), weights(np.nan), weights(np.nan, {"train.batch": 31, "train.micro_batch": 1})
    assert len({(each.dir / "artifacts/model/model.safetensors").read_bytes() for each in runs[:2]}) == 1
    assert dict(runs[2].metrics()["train/loss"]) == pytest.approx(dict(runs[0].metrics()["train/loss"]), rel=1e-4)


def test_holes_are_the_same_as_a_mask_of_any_sort_or_as_transparency(tmp_path):
    wanted = observed_in(job := job_on(tmp_path, image_png=PICTURE, mask_png=MASK)).samples
    found = [observed_in(job_on(tmp_path, image_png=PICTURE, mask_npy=MASK > 0))]
    masks = [Image.fromarray(MASK).convert(mode) for mode in ("1", "P", "RGB")]
    for mask in [*masks, Image.fromarray(np.dstack([0 * MASK + 255, MASK])), Image.fromarray(MASK // 255)]:
        mask.save(job["data"]["mask"])
        found.append(observed_in(job))
    Image.fromarray(np.dstack([PICTURE, MASK])).save(job["data"]["image"])
    found.append(observed_in(job | {"data": {"image": job["data"]["image"]}}))
    assert all(
        (each.samples.places == wanted.places).all() and (each.samples.values == wanted.values).all() for each in found
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"mask_png": MASK.T}, r"mask\.png has 32 rows of 24 pixels, and .*image\.png has 24 of 32"),
        ({"mask_png": 0 * MASK}, r"mask\.png leaves 0 observed points"),
        ({"mask_jpg": MASK}, r"mask\.jpg is compressed"),
        ({"image_npy": np.ones((3, 24, 32))}, r"image\.npy has image of float64 \[3, 24, 32\]"),
        ({"image_npy": np.ones(900)}, r"image\.npy has image of float64 \[900\]"),
        ({"mask_png": MASK, "test_npy": PICTURE * 1.0}, r"test\.npy is far from"),
        ({"test_png": PICTURE}, r"test\.png has no value in any hole"),
    ],
)
def test_a_file_that_does_not_fit_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        observed_in(job_on(tmp_path, **{"image_png": PICTURE} | files))


def test_a_warm_up_that_outlasts_the_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="warmup_steps: is 3, and the run has 3 steps"):
        raykiln.check(job_on(tmp_path, image_png=PICTURE, mask_png=MASK), QUICK | {"optimizer.warmup_steps": 3})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    deep = 200 * PICTURE.astype(np.uint16) + 7
    job = job_on(
        folder := tmp_path_factory.mktemp("field"), image_png=deep * (MASK[..., None] > 0), mask_png=MASK, test_png=deep
    )
    return raykiln.run(job, QUICK | {"train.steps": 150}, local=True, storage=folder / "runs"), folder, deep


def test_the_regulariser_fills_holes_far_better_than_the_network_alone(fitted):
    result = fitted[0].result
    assert result["val_psnr"] > result["baselines"]["no_kar"]["val_psnr"] + 2
    assert result["test_psnr"] > result["baselines"]["biharmonic"]["test_psnr"] - 1


def test_predict_keeps_the_observed_pixels_and_fills_in_what_was_scored(fitted, tmp_path):
    run, folder, truth = fitted
    raykiln.predict(run, folder / "image.png", tmp_path / "filled.png")
    filled = read_pixels(tmp_path / "filled.png").values
    assert (filled[MASK > 0] == truth[MASK > 0]).all()
    assert -10 * np.log10(np.mean(((filled / 65535 - truth / 65535)[MASK == 0]) ** 2)) == pytest.approx(
        run.result["test_psnr"], abs=0.01
    )

    rows, columns = np.argwhere(MASK == 0).T
    pd.DataFrame({"y": rows, "x": columns}).to_csv(tmp_path / "where.csv", index=False)
    raykiln.predict(run, tmp_path / "where.csv", tmp_path / "answers")
    answers = pd.read_csv(tmp_path / "answers/where.csv").filter(like="prediction")
    assert 65535 * answers.to_numpy() == pytest.approx(filled[MASK == 0], abs=0.6)

    raykiln.predict(run, folder / "image.png", tmp_path / "large.npy", scale=3)
    assert np.load(tmp_path / "large.npy")[1::3, 1::3][MASK == 0] == pytest.approx(filled[MASK == 0], abs=1)


def test_predict_refuses_another_image_and_too_large_a_one(fitted, tmp_path):
    run, folder, truth = fitted
    write_pixels(tmp_path / "other.png", Pixels(truth[::-1]))
    with pytest.raises(InputError, match=r"other\.png is not the image"):
        raykiln.predict(run, tmp_path / "other.png", tmp_path / "out.png")
    with pytest.raises(InputError, match="the limit is 25,000,000"):
        raykiln.predict(run, folder / "image.png", tmp_path / "out.png", scale=1000)


def test_a_fork_keeps_the_level_of_its_weights_although_its_trials_prefer_another(tmp_path, monkeypatch):
    job, changes = job_on(tmp_path, image_png=PICTURE, mask_png=MASK), QUICK | {"model.finest": "auto"}
    first = raykiln.run(job, changes, local=True)
    monkeypatch.setattr(
        trials,
        "best_of",
        lambda found, arm: min((each for each in found if each.arm == arm), key=lambda each: each.psnr),
    )
    fork = raykiln.run(job, changes | {"train.steps": 4}, local=True, from_run=first)
    assert fork.result["finest"] == first.result["finest"]


@pytest.mark.parametrize("encoding", ["grid", "hash", "fourier"])
def test_scattered_samples_far_from_the_origin_are_joined(tmp_path, encoding):
    x, y = np.random.default_rng(0).random((2, 130))
    rows = pd.DataFrame({"x": 5e6 + 300 * x, "y": 4e6 + 100 * y, "pressure": 1e7 + np.sin(3 * x) + y})
    changes = {
        "model.finest": 4,
        "model.encoding": encoding,
        "model.hash_rows": 32,
        "model.width": 16,
        "train.steps": 40,
    }
    run = raykiln.run(job_on(tmp_path, points_csv=rows[:100], test_csv=rows[100:]), QUICK | changes, local=True)
    assert run.result["test_psnr"] > 22
    assert raykiln.evaluate(run, tmp_path / "test.csv")["psnr"] == pytest.approx(run.result["test_psnr"], abs=0.5)
    raykiln.predict(run, tmp_path / "test.csv", tmp_path / "out.csv")
    assert (pd.read_csv(tmp_path / "out.csv").eval("prediction - pressure").abs() < 0.4).all()


def test_a_mask_that_marks_its_scratches_gets_a_warning_and_a_sparse_one_does_not(tmp_path):
    def warnings(mask):
        return raykiln.check(job_on(tmp_path, image_png=PICTURE, mask_npy=mask), deep=True).warnings

    assert "invert a mask" in warnings(np.tile(np.arange(32) % 10 == 3, (24, 1)))[0]
    assert not warnings(drawings.holes((24, 32), 0, 0.8))


def test_a_tiff_of_floats_comes_back_in_its_own_units(tmp_path):
    heights = np.where(MASK > 0, 1000 + PICTURE[..., 0].astype(np.float32), np.float32("nan"))
    raykiln.predict(
        raykiln.run(job_on(tmp_path, image_tif=heights), QUICK, local=True), tmp_path / "image.tif", tmp_path / "out"
    )
    filled = read_pixels(tmp_path / "out/image.tif").values[..., 0]
    assert filled.dtype == np.float32 and (filled == heights)[MASK > 0].all() and (filled > 900).all()
