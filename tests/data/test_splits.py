"""A job's `data` section: which rows are trained on, which are scored, and what the user is told."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge

from raykiln import InputError
from raykiln.data.checking import check_headers
from raykiln.data.reading import read_table
from raykiln.data.settings import PredictiveData, TableFiles
from raykiln.data.splits import hold_out, load_splits
from raykiln.data.writing import write_table
from raykiln.plugins.tables import prepare_tables, tables_redefine


def table(rows=40, start=0):
    cells = (
        f"{row * row},{'ab'[row % 2]},p{row // 4},{'yes' if row % 4 else 'no'}\n" for row in range(start, start + rows)
    )
    return "size,kind,patient,label\n" + "".join(cells)


@pytest.fixture
def load(save):
    def load(train=None, target="label", **keys):
        keys |= {name: save(keys[name], f"{name}.csv") for name in ("val", "test") if name in keys}
        return load_splits(PredictiveData(train=save(train or table(), "train.csv"), target=target, **keys))

    return load


def test_each_class_gives_its_share_and_the_preprocessor_sees_only_the_rest(load):
    splits = load()
    assert (np.bincount(splits.val.y).tolist(), splits.test, splits.warnings) == ([2, 6], None, ())
    assert sorted([*splits.train.frame["size"], *splits.val.frame["size"]]) == [row * row for row in range(40)]
    assert splits.preprocessor.inputs == ["size", "kind", "patient"]
    assert splits.preprocessor.input_columns[0].mean == pytest.approx(splits.train.frame["size"].mean())
    assert splits.val.frame.equals(load().val.frame)


def test_given_files_are_scored_under_their_own_names(load):
    splits = load(val=table(8), test=table(2), inputs="kind")
    assert [len(each) for each in (splits.train, splits.val, splits.test)] == [40, 8, 2]
    scores = splits.scores(lambda x: np.tile([0.25, 0.75], (len(x), 1)))
    assert list(scores) == [f"{part}_{name}" for part in ("val", "test") for name in ("accuracy", "auc", "log_loss")]
    assert (scores["val_accuracy"], scores["test_accuracy"]) == (0.75, 0.5)


def test_a_file_that_is_held_out_is_not_trained_on_though_the_pattern_matches(save, tmp_path):
    save(table(), "a.csv"), save("lock", "~$a.csv")
    splits = load_splits(PredictiveData(train=tmp_path / "*.csv", val=save(table(8, 40), "b.csv"), target="label"))
    assert (len(splits.train), len(splits.val)) == (40, 8)


def test_a_group_stays_on_one_side_and_is_no_input(load):
    splits = load(group="patient")
    assert not {*splits.train.frame["patient"]} & {*splits.val.frame["patient"]}
    assert (len(splits.val), splits.preprocessor.inputs) == (8, ["size", "kind"])


def test_a_column_that_is_no_input_may_hold_anything(load):
    dirty = table().replace("\n4,", "\nfour,")
    with pytest.raises(InputError, match=r"data.train: .*train.csv:4 has 'four'"):
        load(dirty)
    assert load(dirty, inputs="kind").preprocessor.features == ["kind=a", "kind=b"]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), min_size=1), st.floats(0.01, 0.99), st.booleans())
def test_holding_out_splits_no_group_and_leaves_every_class_to_train_on(rows, fraction, grouped):
    strata, groups = np.array(rows).T
    held = hold_out(len(rows), fraction, strata=strata, groups=groups if grouped else None)
    assert set(strata[~held]) == set(strata)
    if grouped:
        assert not set(groups[held]) & set(groups[~held])
    else:
        assert np.abs(np.bincount(strata, held) - fraction * np.bincount(strata)).max() <= 1


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"train": table().replace("p0,yes", "p0,", 1)}, "empty in 1 of the 40 rows of data.train"),
        ({"train": "".join(f"{row or ''},{line}\n" for row, line in enumerate(table().split()))}, "has no name"),
        ({"train": "".join(f"{row or 'id'},{line}\n" for row, line in enumerate(table().split()))}, "counts the rows"),
        ({"val": table(8, 100)}, "100% of 'patient' is categories that the model lacks"),
    ],
)
def test_what_is_left_out_or_looks_wrong_is_told(load, keys, warning):
    assert [warning in each for each in load(**keys).warnings] == [True]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train": table(9)}, "has 9 rows with a target.*at least 10"),
        ({"train": table().replace(",no", ",yes")}, "'label' is 'yes' in every training row"),
        ({"target": ["size", "kind"]}, "several targets must be numbers"),
        ({"target": "lable"}, "train.csv has no column 'lable'. Did you mean label"),
        ({"inputs": ["size", "label"]}, "gives the answer away"),
        ({"val": table(8), "val_fraction": 0.5}, "does not apply beside data.val"),
        ({"val": table(8).replace("p1,no", "p1,maybe")}, "val.csv:6 has 'maybe'.*only the classes no, yes"),
        ({"test": table(8).replace("\n4,", "\nfour,")}, "data.test: .*test.csv:4 has 'four'"),
        ({"test": table(8).replace("kind", "sort")}, "test.csv:1 has no column 'kind'"),
        ({"test": table(0)}, "has no rows with a target"),
    ],
)
def test_data_that_no_model_can_use_is_refused_before_training(load, keys, message):
    with pytest.raises(InputError, match=message):
        load(**keys)


def test_the_quick_check_names_the_key_and_imports_no_pandas(save):
    path = save(table())
    with pytest.raises(InputError, match=r"^data.categorical: .*a.csv:1 has no column 'kinds'"):
        check_headers(PredictiveData(train=path, target="label", categorical="kinds"))
    code = f"""
import sys
from raykiln.data import checking, settings
facts = checking.check_headers(settings.PredictiveData(train={str(path)!r}, target="label"))
print(facts, {{"numpy", "pandas", "pyarrow"}} & set(sys.modules))
"""
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert found.stdout == "{'files': 1, 'columns': 4} set()\n"


def test_a_kind_gets_splits_or_one_frame(save):
    path = save(table())
    predictive = prepare_tables(
        SimpleNamespace(data=PredictiveData(train=path, target="label", inputs="kind")), 1, None
    )
    assert predictive.plan.facts == {"train_rows": 32, "val_rows": 8, "inputs": 1, "features": 2, "classes": 2}
    assert prepare_tables(SimpleNamespace(data=TableFiles(files=path)), 1, None).data.shape == (40, 4)


def test_runs_that_were_scored_on_other_rows_are_not_comparable():
    split, given = (SimpleNamespace(data=PredictiveData(train="a", target="y", val=val)) for val in ([], "b"))
    assert tables_redefine(split, "data.train", "val_rmse") and tables_redefine(given, "data.target", "val_rmse")
    assert not tables_redefine(given, "data.train", "val_rmse") and not tables_redefine(
        split, "data.inputs", "val_rmse"
    )


@pytest.mark.parametrize(
    ("name", "target", "metric", "reference"),
    [("concrete", "strength", "rmse", 11.832), ("adult", "income", "auc", 0.9092)],
)
def test_a_linear_model_on_a_real_table_scores_as_on_scikit_learns_own_features(
    test_data, tmp_path, name, target, metric, reference
):
    frame = read_table(test_data / f"tables/{name}.csv")
    held = np.arange(len(frame)) % 5 == 4
    write_table(tmp_path / "train.csv", frame[~held])
    write_table(tmp_path / "val.parquet", frame[held])
    splits = load_splits(PredictiveData(train=tmp_path / "train.csv", val=tmp_path / "val.parquet", target=target))
    model = (LogisticRegression() if splits.preprocessor.classes else Ridge()).fit(splits.train.x, splits.train.y)
    scores = splits.scores(getattr(model, "predict_proba", model.predict))
    assert scores[f"val_{metric}"] == pytest.approx(reference, rel=5e-4)
