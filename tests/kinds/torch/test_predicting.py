"""New data through a trained model, against the module called by hand."""

import numpy as np
import pandas
import pytest
import torch
from PIL import ExifTags, Image
from torch.nn.functional import cross_entropy

import raykiln
from raykiln.errors import InputError
from support.torch_runs import job_of, run_here


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def train(job):
        run = run_here(job, storage=tmp_path_factory.mktemp("runs"))
        assert not [each for each in run.record.warnings if "metrics" in each or "saved" in each or "report" in each]
        return run, raykiln.load_model(run)

    return train


@pytest.fixture(scope="module")
def classifier(trained):
    return trained(job_of("odd", noisy=True))[1]


ROWS = np.random.default_rng(0).normal(size=(19, 4))
LABELS = ROWS[:, :3].argmax(1)


def test_arrays_and_tables_give_the_modules_own_answers(classifier, tmp_path):
    output = classifier.model(torch.tensor(ROWS).float()).detach()
    frame = pandas.DataFrame(ROWS, columns=list("abcd")).assign(kind=LABELS, id="x")
    np.save(tmp_path / "a.npy", ROWS)
    np.savez(tmp_path / "a.npz", rows=ROWS, labels=LABELS)
    frame.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    frame[list("dcba")].to_parquet(tmp_path / "a.parquet")
    pandas.DataFrame({"x": ROWS.tolist(), "y": LABELS}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    keys = {"csv": {"target": "kind", "ignore": "id"}, "parquet": {"columns": list("abcd")}}
    for ending in ("npy", "npz", "csv", "parquet", "jsonl"):
        rows = raykiln.predict(classifier, tmp_path / f"a.{ending}", **keys.get(ending, {}))
        assert list(rows) == ["prediction", "probability_0", "probability_1", "probability_2"]
        assert list(rows["prediction"]) == output.argmax(1).tolist()
        np.testing.assert_allclose(rows.iloc[:, 1:], output.softmax(1), atol=1e-5)
    np.testing.assert_allclose(raykiln.predict(classifier, ROWS, raw=True), output, atol=1e-5)
    in_memory = torch.utils.data.TensorDataset(torch.tensor(ROWS), torch.tensor(LABELS))
    for data, given in ((tmp_path / "a.npz", {}), (tmp_path / "a.csv", keys["csv"]), (in_memory, {})):
        scores = raykiln.evaluate(classifier, data, **given)
        assert (scores["loss"], scores["count"]) == pytest.approx(
            (cross_entropy(output, torch.tensor(LABELS)).item(), 19)
        )


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pandas.DataFrame(ROWS).assign(id=1), "takes 4 numbers, and this has 5.*ignore="),
        (pandas.DataFrame({"a": [1, None], "b": 1, "c": 1, "d": 1}), "Row 2 has an empty cell in column 'a'"),
        (ROWS.reshape(19, 2, 2), r"shape \[2, 2\] in each row, and the task's has \[4\]"),
        (ROWS[:, :3], r"shape \[3\] in each row"),
        (np.full((1, 4), np.nan), "not finite"),
        (np.full((1, 4), 255, np.uint8), "pixels up to 255.*`prepare`"),
        (np.array([["a"] * 4]), "takes numbers"),
    ],
)
def test_data_in_another_form_is_refused(classifier, data, words):
    with pytest.raises(InputError, match=words):
        raykiln.predict(classifier, data)


def test_unscaled_data_is_warned_of_and_a_missing_target_is_refused(classifier, caplog):
    raykiln.predict(classifier, ROWS * 1000)
    assert "far from those that the model learned from" in caplog.text
    with pytest.raises(InputError, match="target=NAME"):
        raykiln.evaluate(classifier, pandas.DataFrame(ROWS))


def test_images_are_scaled_as_in_training_and_their_folders_are_their_classes(trained, tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 256, (6, 5, 5, 3), np.uint8), np.arange(6) // 3
    np.savez(tmp_path / "set.npz", images=images, labels=labels)
    run, model = trained(job_of("pictures", file=str(tmp_path / "set.npz")))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / "images" / ("dark", "light")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    chances = model.model(torch.tensor(images).permute(0, 3, 1, 2) / 255).softmax(1).detach()
    rows = raykiln.predict(model, tmp_path / "images")
    assert list(rows["prediction"]) == [("dark", "light")[each] for each in chances.argmax(1)]
    np.testing.assert_allclose(rows["probability_light"], chances[:, 1], atol=1e-5)
    assert raykiln.evaluate(model, tmp_path / "images")["loss"] == pytest.approx(run.result["val_loss"])
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 3
    Image.fromarray(images[0]).rotate(180).convert("RGBA").save(tmp_path / "turned.png", exif=turned)
    assert raykiln.predict(model, tmp_path / "turned.png")["probability_light"][0] == pytest.approx(
        chances[0, 1].item()
    )
    with pytest.raises(InputError, match=r"model\(float32 \[1, 3, 1, 1\]\)(.|\n)*had the shape \[3, 5, 5\]"):
        raykiln.predict(model, [Image.new("RGB", (1, 1))])
    with pytest.raises(InputError, match="transparent"):
        raykiln.predict(model, [Image.new("RGBA", (5, 5))])
    with pytest.raises(InputError, match=r"shape \[5, 5, 3\] in each row, and the task's has \[3, 5, 5\]"):
        raykiln.predict(model, tmp_path / "set.npz")


def test_a_regression_takes_its_rows_through_prepare_and_a_binary_classifier_gives_chances(trained):
    frame, rows = pandas.DataFrame(ROWS, columns=list("abcd")), torch.tensor(ROWS).float()
    model = trained(job_of("table"))[1]
    np.testing.assert_allclose(raykiln.predict(model, frame * 10)["prediction"], model.model(rows).detach(), atol=1e-5)
    model = trained(job_of("table", binary=True))[1]
    np.testing.assert_allclose(
        raykiln.predict(model, frame)["probability_1"], model.model(rows).sigmoid().detach(), 1e-5
    )


@pytest.mark.parametrize("decoder", [False, pytest.param(True, marks=pytest.mark.faults)])
def test_a_transformers_model_on_a_hugging_face_data_set_of_uneven_texts(trained, decoder, tmp_path):
    run, model = trained(job_of("hugging_face", decoder=decoder))
    assert raykiln.evaluate(model) == {name: run.result[f"val_{name}"] for name in ("loss", "accuracy")}
    ids = [[3, 4], [5, 6, 7, 8, 9]]
    frame = pandas.DataFrame({"input_ids": ids, "label": ["odd", "even"]})
    frame.to_json(file := tmp_path / "new.jsonl", orient="records", lines=True)
    logits = torch.cat([model.model(input_ids=torch.tensor([each])).logits for each in ids]).detach()
    np.testing.assert_allclose(raykiln.predict(model, file)["probability_odd"], logits.softmax(1)[:, 1], atol=1e-5)
    assert raykiln.evaluate(model, file)["loss"] == pytest.approx(
        cross_entropy(logits, torch.tensor([1, 0])).item(), abs=1e-5
    )
