"""Jobs of `image.steerable`: their files, and their models' answers."""

import shutil

import drawings
import nibabel
import numpy as np
import pytest
from PIL import Image

import raykiln
from raykiln.checks.job import load_job
from raykiln.errors import InputError
from raykiln.kinds.image.steerable.dataset import preflight

STROKES = drawings.shapes(20, 0, side=12)
TINY = {"model.width": 1, "train.batch": 4, "train.steps": 2, "baselines": []}


def job_on(train, **data):
    return {"kind": "image.steerable", "data": {"train": str(train), **data}}


def dataset(train, **data):
    return preflight(load_job(job_on(train, **data)).job, 1, None).data


def by_class(folder, images=STROKES["images"], labels=STROKES["labels"], ending="png"):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{index:02}.{ending}")
    return folder


def archive(folder, **arrays):
    np.savez(folder / "mine.npz", **STROKES | arrays)
    return folder / "mine.npz"


def everything(data):
    images = np.concatenate([each.images for each in data.splits.values()])
    pairs = zip((label for each in data.splits.values() for label in each.labels), images.round(3) + 0, strict=True)
    return sorted((label, image.ravel().tolist()) for label, image in pairs)


def test_folders_and_arrays_of_any_depth_and_order_give_one_data_set(tmp_path):
    images, labels = STROKES["images"], STROKES["labels"]
    wanted = everything(dataset(archive(tmp_path)))
    for arrays in (
        {"images": images[..., None] / 255, "labels": labels[:, None]},
        {"images": images[:, None], "labels": labels.astype("S")},
    ):
        assert everything(dataset(archive(tmp_path, **arrays))) == wanted
    folder = by_class(tmp_path / "cells [new]", 257 * images.astype(np.uint16), ending="TIF")
    (folder / "ell/day 2").mkdir()
    (folder / "ell/01.TIF").rename(folder / "ell/day 2/01.TIF")
    for name in ("Thumbs.db", ".DS_Store", "notes.txt"):
        (folder / "tee" / name).write_text("x")
    assert everything(dataset(folder)) == wanted
    assert list(raykiln.check(job_on(folder)).warnings) == [
        "data.train has 1 files that are no images, and are left out, such as notes.txt."
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones((20, 144))}, r"has images of float64 \[20, 144\]"),
        ({"images": np.ones((20, 32, 32, 13))}, "Set data.dimensions"),
        ({"labels": np.arange(19)}, r"has 20 images, and labels of \[19\]"),
        ({"labels": np.eye(20)}, "as labels.argmax"),
        ({"labels": np.linspace(0, 1, 20)}, "not whole numbers"),
        ({"labels": np.zeros(20)}, "all the others have the class 0"),
        ({"images": STROKES["images"] * np.nan}, "image 0 has NaN"),
        ({"images": np.array([np.ones(2), np.ones(3)], object)}, "holds Python objects"),
    ],
)
def test_a_wrong_array_is_named(tmp_path, arrays, message):
    with pytest.raises(InputError, match=rf"mine\.npz.*{message}"):
        dataset(archive(tmp_path, **arrays))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "spiral").mkdir(), "spiral holds no image"),
        (lambda folder: (folder / "ell/01.png").write_text("x"), r"01\.png cannot be read"),
        (lambda folder: (folder / "ell/01.png").rename(folder / "01.png"), r"01\.png lies in no class"),
        (lambda folder: [by_class(folder / each) for each in ("train", "test")], "holds the splits test and train"),
    ],
)
def test_a_wrong_folder_is_named(tmp_path, spoil, message):
    spoil(folder := by_class(tmp_path / "cells"))
    with pytest.raises(InputError, match=message):
        dataset(folder)


def test_a_test_class_that_training_lacks_is_named(tmp_path):
    other = by_class(tmp_path / "test", labels=["spiral"] * 20)
    with pytest.raises(InputError, match=r"data\.test.*00\.png has the class spiral"):
        dataset(archive(tmp_path), test=str(other))


def test_too_many_positions_for_attention_are_refused_at_once(tmp_path):
    with pytest.raises(InputError, match=r"4,096 positions.*Try 4"):
        raykiln.check(job_on(archive(tmp_path), size=128), {"model.levels": 1})


def test_training_is_in_fp32_and_not_compiled_on_any_machine(tmp_path):
    train = load_job(job_on(archive(tmp_path))).job.train
    assert (train.precision, train.compile) == ("fp32", False)


def test_a_warm_up_that_outlasts_the_epochs_is_refused(tmp_path):
    changes = {"train.epochs": 2, "train.batch": 18, "optimizer.warmup_steps": 50}
    with pytest.raises(InputError, match="warmup_steps: is 50, and the run has 2 steps"):
        raykiln.check(job_on(archive(tmp_path)), changes, deep=True)


def test_a_classifier_of_upright_images_of_any_size_names_turned_ones(tmp_path):
    train, test = (drawings.shapes(count, seed, side=14) for count, seed in ((100, 0), (20, 1)))
    cropped = [each[index % 2 :, index % 3 :] for index, each in enumerate(train["images"])]
    changes = TINY | {"model.width": 3, "model.blocks": 0, "train.batch": 10, "train.steps": 100}
    run = raykiln.run(job_on(by_class(tmp_path / "train", cropped, train["labels"])), changes, local=True)
    assert run.result["equivariance_error"] < 1e-4

    odd = test["images"][:, 1:]
    upright, turned = (raykiln.predict(run, each) for each in (odd, np.rot90(odd, 1, (1, 2))[..., None].repeat(3, -1)))
    assert list(upright) == ["prediction", *(f"probability_{each}" for each in sorted(drawings.STROKES))]
    assert np.allclose(upright.iloc[:, 1:], turned.iloc[:, 1:], atol=1e-3)
    assert (accuracy := (turned["prediction"] == test["labels"]).mean()) >= 0.8

    folder = by_class(tmp_path / "test", odd, test["labels"])
    assert raykiln.evaluate(run, folder)["accuracy"] == accuracy
    named = raykiln.predict(run, folder)
    assert np.mean([f"/{row.prediction}/" in row.file for row in named.itertuples()]) == accuracy
    assert [len(raykiln.predict(run, each)) for each in (odd[0, ..., None].repeat(3, -1), [odd[0], odd[1, 2:]])] == [
        1,
        2,
    ]
    with pytest.raises(InputError, match="values up to 255"):
        raykiln.predict(run, odd.astype(float))


def test_the_baselines_are_runs_on_the_same_data_and_only_the_cnn_is_not_equivariant(tmp_path):
    result = raykiln.run(job_on(archive(tmp_path)), TINY | {"baselines": None}, local=True).result
    cnn, plain = result["baselines"]["cnn_augmented"], result["baselines"]["no_attention"]
    assert plain["equivariance_error"] < 1e-4 < 1e-2 < cnn["equivariance_error"]
    assert plain["parameters"] < result["parameters"] < cnn["parameters"]


def to_segment(folder, images, labels, save):
    for name, arrays in (("images", images), ("labels", labels)):
        (folder / name).mkdir(parents=True)
        for index, each in enumerate(arrays):
            save(each, folder / name / str(index))
    return folder


def save_png(array, stem):
    Image.fromarray(array).save(stem.with_suffix(".png"))


def test_a_segmenter_answers_at_the_images_own_size_and_turns_with_it(tmp_path):
    images, labels = (each[:, 1:, 4:] for each in drawings.fibres(30, 0, side=20).values())
    folder = to_segment(tmp_path / "train", images, 100 * labels, save_png)
    changes = TINY | {"model.width": 2, "model.blocks": 0, "train.steps": 120, "data.size": 16, "train.turns": True}
    run = raykiln.run(job_on(folder), changes, local=True)
    scores = raykiln.evaluate(run, folder)
    assert scores["dice"] > 0.6 and scores["rotated_dice"] == pytest.approx(scores["dice"], abs=1e-3)

    raykiln.predict(run, folder, tmp_path / "out")
    found = np.stack([Image.open(tmp_path / f"out/{index}.png") for index in range(30)])
    assert (found == 100 * labels).mean() == pytest.approx(scores["accuracy"])
    np.save(tmp_path / "turned.npy", np.rot90(images, 1, (1, 2)))
    raykiln.predict(run, tmp_path / "turned.npy", tmp_path / "labels.npy")
    assert (np.load(tmp_path / "labels.npy") == np.rot90(found, 1, (1, 2))).mean() > 0.999

    save_png(labels[0, 1:], folder / "labels/7")
    with pytest.raises(InputError, match=r"labels/7\.png has labels of \[18, 16\], and .*images/7\.png is \[19, 16\]"):
        dataset(folder)


def test_a_nifti_volume_gets_the_same_labels_however_its_axes_are_stored(tmp_path):
    def save(array, stem, affine=None):
        affine = np.diag([1.0, 1, 2, 1]) if affine is None else affine
        nibabel.save(nibabel.Nifti1Image(array, affine), stem.with_suffix(".nii.gz"))

    images, labels = (each[..., ::2] for each in drawings.fibres(4, 0, 3, 8).values())
    folder = to_segment(tmp_path / "train", images, labels, save)
    assert dataset(folder).splits["train"].extents[0].tolist() == [8, 8, 8]
    run = raykiln.run(job_on(folder), TINY | {"optimizer.lr": 1e-4}, local=True)

    (tmp_path / "new").mkdir()
    original = nibabel.load(shutil.copy(folder / "images/0.nii.gz", tmp_path / "new"))
    nibabel.save(stored := original.as_reoriented([[2, 1], [0, -1], [1, 1]]), tmp_path / "new/1.nii")
    raykiln.predict(run, tmp_path / "new", tmp_path / "out")
    one, other = nibabel.load(tmp_path / "out/0.nii.gz"), nibabel.load(tmp_path / "out/1.nii")
    assert (other.affine == stored.affine).all() and len(np.unique(one.dataobj)) > 1
    assert (nibabel.as_closest_canonical(other).get_fdata() == one.get_fdata()).mean() > 0.99

    wanted, mask = dataset(folder).splits["train"].labels, nibabel.load(folder / "labels/1.nii.gz")
    nibabel.save(mask.as_reoriented([[0, -1], [1, -1], [2, 1]]), folder / "labels/1.nii.gz")
    assert np.array_equal(dataset(folder).splits["train"].labels, wanted)
    save(labels[3], folder / "labels/3", np.eye(4))
    with pytest.raises(InputError, match=r"3\.nii\.gz lies elsewhere"):
        dataset(folder)

    (cut := folder / "images/2.nii.gz").write_bytes(cut.read_bytes()[:-60])
    with pytest.raises(InputError, match=r"2\.nii\.gz cannot be read"):
        dataset(folder)


@pytest.mark.parametrize(
    "names", [("Images", "Masks"), ("image", "mask"), ("imagesTr", "labelsTr"), ("img/p1", "annotations/p1")]
)
def test_masks_are_found_under_their_usual_names(tmp_path, names):
    images, labels = drawings.fibres(4, 0, side=8).values()
    for name, arrays in zip(names, (images, labels), strict=True):
        (tmp_path / "set" / name).mkdir(parents=True)
        for index, each in enumerate(arrays):
            save_png(each, tmp_path / "set" / name / str(index))
    assert dataset(tmp_path / "set").classes == [0, 1, 2]


def test_masks_are_never_taken_for_a_class_nor_numbered_by_different_palettes(tmp_path):
    folder = to_segment(tmp_path / "set", *drawings.fibres(4, 0, side=8).values(), save_png)
    (mask := Image.open(folder / "labels/2.png")).putpalette([255, 0, 0] * 3)
    mask.save(folder / "labels/2.png")
    with pytest.raises(InputError, match=r"2\.png give the number 0 different colours"):
        dataset(folder)
    (folder / "images").rename(folder / "raw")
    with pytest.raises(InputError, match="The folder labels would be taken for a class"):
        dataset(folder)


def test_a_folder_inside_a_class_may_have_another_classs_name(tmp_path):
    folder = by_class(tmp_path / "set", labels=["0/0", "0/1", "1/0", "1/1"] * 5)
    splits = dataset(folder, val=str(folder)).splits
    assert splits["val"].labels == splits["train"].labels == ["0"] * 10 + ["1"] * 10


def test_eight_bits_are_refused_by_a_model_of_larger_numbers(tmp_path):
    with pytest.raises(InputError, match="up to 1, and the training images reach 255"):
        dataset(archive(tmp_path, images=1.0 * STROKES["images"]), test=str(by_class(tmp_path / "test")))
