"""The preprocessor agrees with scikit-learn, and treats new rows as it treated the training rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from raykiln import InputError
from raykiln.data.metrics import classification_scores
from raykiln.data.preprocessing import Preprocessor
from raykiln.data.reading import read_chunks, read_table
from raykiln.data.settings import TABLE_ENDINGS
from raykiln.data.writing import write_table
from raykiln.errors import DamagedFile, TrainingError


def flats(rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "area": np.where(np.arange(rows) % 9, random.normal(70, 20, rows).round(2), np.nan),
            "city": random.choice(["Porto", "Lyon", "Kraków"], rows),
            "zip": random.choice(["007", "12", "7"], rows),
            "floor": random.integers(0, 3, rows),
            "lift": random.random(rows) < 0.5,
            "sold": random.choice(["2024-01-31", "2023-06-01"], rows),
            "price": random.normal(3e5, 1e5, rows).round(),
        }
    )


INPUTS = ["area", "city", "zip", "floor", "lift", "sold"]
TRAIN, NEW = flats(60, 0), flats(20, 1)
FITTED = Preprocessor.fit(TRAIN, INPUTS, ["price"], ["floor"])


def fit_one(values, **keys):
    return Preprocessor.fit(pd.DataFrame({"a": values, "b": np.arange(len(values))}), ["a", "b"], **keys)


def fit_target(values, **keys):
    return Preprocessor.fit(pd.DataFrame({"y": values, "b": np.arange(len(values))}), ["b"], ["y"], **keys)


def test_features_are_scikit_learns_fitted_on_the_training_rows():
    def amounts(frame):
        return np.c_[frame["area"], frame["sold"].to_numpy("datetime64[D]").astype(float)]

    scaled = np.nan_to_num(StandardScaler().fit(amounts(TRAIN)).transform(amounts(NEW)))
    one_hot = OneHotEncoder(sparse_output=False).fit(TRAIN[INPUTS[1:5]]).transform(NEW[INPUTS[1:5]])
    one_hot[:, [4, 5]] = one_hot[:, [5, 4]]  # Ours are sorted by value: 007, 7, 12.
    assert FITTED.x(NEW) == pytest.approx(np.c_[scaled[:, 0], NEW["area"].isna(), one_hot, scaled[:, 1]])
    assert FITTED.features[:4] == ["area", "area is empty", "city=Kraków", "city=Lyon"]


@pytest.mark.parametrize("ending", TABLE_ENDINGS)
def test_a_saved_preprocessor_gives_the_same_features_from_any_format_row_by_row(tmp_path, ending):
    loaded = Preprocessor.from_json(FITTED.to_json())
    write_table(path := tmp_path / f"a{ending}", NEW[INPUTS[::-1]][NEW["zip"] != "007"])
    found = [loaded.x(chunk) for chunk in read_chunks(path, rows=1, types=loaded.types)]
    assert np.array_equal(np.concatenate(found), FITTED.x(NEW[NEW["zip"] != "007"]))


def test_a_damaged_preprocessor_is_refused():
    with pytest.raises(DamagedFile, match="Restore the file"):
        Preprocessor.from_json(FITTED.to_json()[:-9])


def test_what_stood_for_an_empty_cell_in_training_still_does(save):
    fitted = Preprocessor.from_json(fit_one([1.0, 3.0, -999], missing=["-999", "unknown"]).to_json())
    expected = [[0, 1], [0, 1], [1, 0]]
    from_file = read_table(save("a,b\n-999,0\nunknown,0\n3,0\n"), types=fitted.types)
    assert fitted.x(from_file)[:, :2].tolist() == expected
    for cells in [-999, -999.0, 3], [-999, "unknown", 3]:
        assert fitted.x(pd.DataFrame({"a": cells, "b": 0}))[:, :2].tolist() == expected


@pytest.mark.parametrize(
    ("trained", "cell", "feature"),
    [
        ([1, 2], "2.0", "a=2"),
        ([True, False], "TRUE", "a=True"),
        (["Lyon", "Porto"], " lyon ", "a=Lyon"),
        (["male", "NA"], None, "a=NA"),
        (["male", None], "N/A", "a is empty"),
        (["NA", None], None, "a is empty"),
        (["Lyon", "Porto"], "Paris", None),
        (["007", "7"], "7.0", None),
    ],
)
def test_a_category_is_known_by_any_spelling_that_can_mean_only_it(trained, cell, feature):
    fitted = fit_one(trained, categorical=["a"])
    row = fitted.x(pd.DataFrame({"a": [cell], "b": 0}))[0, :-1]
    assert [fitted.features[index] for index in np.flatnonzero(row)] == [feature] * bool(feature)


@pytest.mark.parametrize(
    "dates",
    [
        ["2024-01-02", "2024-01-04"],
        ["2024/01/02", "2024/01/04"],
        ["02.01.2024", "04.01.2024"],
        ["2024-01-02T12:00+12:00", "2024-01-04 00:00:00"],
    ],
)
def test_a_date_that_can_mean_one_day_is_a_number_of_days(dates):
    column = fit_one(dates).input_columns[0]
    assert (column.mean, column.scale) == pytest.approx((np.datetime64("2024-01-03").astype(int), 1))


@pytest.mark.parametrize(
    ("values", "warning", "is_kept"),
    [
        ([5, 5, 5], "the same in every training row", False),
        ([f"row {each}" for each in range(30)], "a text of its own", False),
        (["01/02/2024", "03/02/2024"], "dates such as '03/02/2024'.*2024-01-31", False),
        ([f"{each % 12}.5 mm" for each in range(36)], "'0.5 mm'.*plain numbers", True),
        (["Male", "male", "female"], "both 'Male' and 'male'", True),
        ([f"c{each % 150}" for each in range(450)], "150 categories. Only the 100", True),
    ],
)
def test_an_input_that_is_left_out_or_may_be_misread_gets_a_warning(values, warning, is_kept):
    fitted = fit_one(values)
    assert pd.Series(fitted.warnings).str.contains(warning).tolist() == [True]
    assert ("a" in fitted.inputs) == is_kept


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"area": "big"}, "Row 1 has 'big' in column 'area'"),
        ({"area": "1,5"}, "Row 1 has '1,5' in column 'area'"),
        ({"area": np.inf}, "finite number"),
        ({"sold": "01/02/2024"}, "Write a date like"),
    ],
)
def test_a_wrong_cell_in_new_rows_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        FITTED.x(NEW.assign(**change))


@pytest.mark.parametrize(
    ("values", "classes"),
    [(["b", "a", "c"], ["a", "b", "c"]), ([1, 0], [0, 1]), ([1.0, -1.0], [-1, 1]), ([True, False], [False, True])],
)
def test_classes_are_sorted_and_predicted_as_the_target_had_them(values, classes):
    fitted = fit_target(values)
    found = fitted.predictions(np.eye(len(classes)))
    assert list(found) == ["prediction", *(f"probability_{each}" for each in classes)]
    assert found["prediction"].tolist() == classes
    assert fitted.y(pd.DataFrame({"y": classes})).tolist() == list(range(len(classes)))


def test_other_numbers_are_classes_only_when_they_are_named_so():
    amounts = fit_target([2, 10, 1] * 4)
    assert not amounts.classes and "data.categorical" in amounts.warnings[0]
    assert fit_target([2, 10, 1], categorical=["y"]).classes == ("1", "2", "10")


@pytest.mark.parametrize("scale", [1e-200, 1, 1e150])
def test_amounts_are_predicted_and_scored_in_the_users_units(scale):
    frame = TRAIN.assign(price=TRAIN["price"] * scale)
    fitted = Preprocessor.fit(frame, ["city"], ["price"])
    assert (fitted.y(frame).mean(), fitted.y(frame).std()) == pytest.approx((0, 1))
    assert fitted.predictions(fitted.y(frame))["prediction"].to_numpy() / scale == pytest.approx(TRAIN["price"])
    if scale == 1:
        assert fitted.scores(frame, np.zeros(60), "val_") == {"val_rmse": pytest.approx(np.std(frame["price"]))}


def test_each_of_several_targets_has_its_column():
    fitted = Preprocessor.fit(TRAIN, ["city"], ["price", "floor"])
    found = fitted.predictions(fitted.y(NEW))
    assert list(found) == ["prediction_price", "prediction_floor"]
    assert found.to_numpy() == pytest.approx(NEW[["price", "floor"]].to_numpy())


def test_logits_and_a_wrong_shape_are_refused():
    for outputs, message in ([[2.0, -1.0]], "softmax"), ([0.3], "Give 2 for each row"):
        with pytest.raises(TrainingError, match=message):
            fit_target(["a", "b"]).predictions(outputs)


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_are_scikit_learns(classes):
    random = np.random.default_rng(classes)
    truth, counts = random.integers(classes, size=200), random.integers(1, 5, (200, classes))  # With many ties.
    given = counts / counts.sum(axis=1, keepdims=True)
    assert classification_scores(truth, given) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, given.argmax(axis=1)),
            "auc": metrics.roc_auc_score(truth, given[:, 1] if classes == 2 else given, multi_class="ovr"),
            "log_loss": metrics.log_loss(truth, given),
        }
    )
