"""What `raykiln predict` and `raykiln eval` promise for any model that answers in rows."""

import csv
import io
import json
import tracemalloc

import numpy as np
import openpyxl
import pandas
import pytest

import raykiln
from raykiln import InputError, sdk
from support.cli import PLUGIN


@pytest.fixture
def here(cli, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.chdir(cli.cwd)
    return cli.in_process()


@pytest.fixture
def run(here):
    """Its model adds 10."""
    return raykiln.run({"kind": "sum", "name": "ten", "steps": 10}, local=True)


def table(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pandas.DataFrame(columns).to_csv(path, index=False)
    return path


def rows_of(text):
    return list(csv.reader(io.StringIO(text)))


def test_a_run_and_its_export_predict_and_score_alike_and_say_their_step(here, run, tmp_path):
    table(tmp_path / "in.csv", x=[3, 1, 2])
    assert "(step 10 of 10)" in here("export", "ten", "out").stdout
    for model in ("ten", run.id[:6], run.dir, "out"):
        printed = here("predict", model, "in.csv")
        assert rows_of(printed.stdout) == [["prediction"], ["13"], ["11"], ["12"]]
        assert f"run {run.id} at step 10 of 10" in printed.stderr
        assert here.json("eval", model, "in.csv") == raykiln.evaluate(model, "in.csv") == {"largest": 13}
        assert raykiln.load_model(model).origin.items() >= {"run": run.id, "step": 10, "finished": True}.items()


@pytest.mark.parametrize("ending", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_the_rows_of_many_files_keep_their_order_and_name_their_file(here, run, tmp_path, ending):
    values = np.random.default_rng(0).permutation(2500)
    table(tmp_path / "z.csv", x=values[:2100])
    (tmp_path / "parts").mkdir()
    pandas.DataFrame({"x": values[2100:2300]}).to_parquet(tmp_path / "parts/a.parquet")
    np.savez(tmp_path / "parts/b.npz", x=values[2300:])
    written = here.json("predict", "ten", "z.csv", "parts", "parts/*.npz", "times=2", "-o", f"out{ending}")
    assert (written["rows"], written["model"]["run"]) == (2500, run.id)
    read = {
        ".csv": pandas.read_csv,
        ".tsv": pandas.read_table,
        ".jsonl": lambda path: pandas.read_json(path, lines=True),
        ".parquet": pandas.read_parquet,
        ".xlsx": pandas.read_excel,
    }[ending](f"out{ending}")
    assert read["prediction"].tolist() == (values + 20).tolist()
    assert read["file"].tolist() == ["z.csv"] * 2100 + ["parts/a.parquet"] * 200 + ["parts/b.npz"] * 200


def test_memory_does_not_grow_with_the_rows(run, tmp_path):
    model, peaks = raykiln.load_model(run), []
    for rows in (100, 3000, 30_000):
        np.savez(path := tmp_path / f"{rows}.npz", x=np.arange(rows), unused=np.zeros((rows, 10)))
        tracemalloc.start()
        written = raykiln.predict(model, path, tmp_path / f"{rows}.jsonl")
        assert raykiln.evaluate(model, path) == {"largest": rows + 9} and written["rows"] == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The further rows' answers alone would take eight bytes each.
    assert peaks[2] - peaks[1] < 27_000 * 8


def test_no_file_is_replaced_unless_asked_and_an_input_never(here, run, tmp_path):
    source, output = table(tmp_path / "in.csv", x=[1]), tmp_path / "out.csv"
    output.write_text("mine")
    (tmp_path / "link.csv").symlink_to(source)
    assert "--overwrite" in here("predict", "ten", source, "-o", output, code=2).stderr
    for name in ("in.csv", "link.csv"):
        assert "is the input" in here("predict", "ten", source, "-o", name, "--overwrite", code=2).stderr
    assert (output.read_text(), source.read_text()) == ("mine", "x\n1\n")
    here("predict", "ten", source, "-o", output, "--overwrite")
    assert output.read_text() == "prediction\n11\n"


def test_a_fault_in_a_later_file_names_it_and_leaves_no_half_of_an_output(here, run, tmp_path):
    table(tmp_path / "good.csv", x=range(3000))
    table(tmp_path / "bad.csv", y=[1])
    (output := tmp_path / "out.csv").write_text("mine")
    before = set(tmp_path.iterdir())
    for words in (("-o", output, "--overwrite"), ()):
        failed = here("predict", "ten", "good.csv", "bad.csv", *words, code=2)
        assert "bad.csv" in failed.stderr and "'x'" in failed.stderr and not failed.stdout
    assert output.read_text() == "mine" and set(tmp_path.iterdir()) == before


def test_a_cell_that_would_be_a_formula_stays_text(here, run, tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2+3", "plain"]
    table(tmp_path / "in.csv", x=[-11, -12, -13, -14], name=names)
    words = "predict", "ten", "in.csv", "keep=name", "tag==HYPERLINK(A1)"
    inert = ["'=1+1", "'@SUM(A1)", "'-2+3", "plain"]
    expected = [[name, str(-number), "'=HYPERLINK(A1)"] for number, name in enumerate(inert, start=1)]
    here(*words, "-o", "out.csv")
    assert rows_of((tmp_path / "out.csv").read_text())[1:] == rows_of(here(*words).stdout)[1:] == expected
    here(*words, "-o", "out.xlsx")
    cells = [row[0] for row in openpyxl.load_workbook("out.xlsx").active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type) for cell in cells] == [(name, "s") for name in names]


@pytest.mark.parametrize(
    ("ids", "words"),
    [(["007", "010"], []), (["12345678901234567890123", "5"], []), (["1.10", "1.1"], ["categorical=id"])],
)
def test_a_kept_id_is_copied_as_it_is_written(here, run, tmp_path, ids, words):
    table(tmp_path / "in.csv", id=ids, x=[1, 2])
    printed = rows_of(here("predict", "ten", "in.csv", "keep=[id, x]", *words).stdout)
    assert printed == [["id", "x", "prediction"], [ids[0], "1", "11"], [ids[1], "2", "12"]]


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_answers(run, tmp_path):
    (path := tmp_path / "in.csv").write_bytes("Größen\r\n\r\n x ;note\r\n1,5;ä\r\n;\r\n2,25;b\r\n".encode("cp1252"))
    with pytest.raises(InputError, match="encoding"):
        raykiln.predict(run, path)
    assert raykiln.predict(run, path, encoding="cp1252")["prediction"].tolist() == [11.5, 12.25]


def test_printed_rows_are_utf_8_in_any_locale(cli, run, tmp_path):
    table(tmp_path / "in.csv", x=[1], name=["Zoë"])
    assert "Zoë,11" in cli("predict", "ten", "in.csv", "keep=name", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_what_a_models_code_prints_stays_out_of_the_answer(here, run, tmp_path):
    table(tmp_path / "in.csv", x=[1])
    job = here.job("job", kind="sum", base="ten")
    for words in (
        ("export", "ten", "out"),
        ("check", job, "--deep"),
        ("run", job, "--local"),
        ("eval", "ten", "in.csv"),
    ):
        answered = here(*words, "--json")
        assert json.loads(answered.stdout) and "own code may print" in answered.stderr
    assert here("predict", "ten", "in.csv").stdout == "prediction\n11\n"


def test_a_frame_in_memory_keeps_its_index(run):
    frame = pandas.DataFrame({"x": [3, 1, 2]}, index=["c", "a", "a"])
    expected = pandas.DataFrame({"prediction": [33, 31, 32]}, index=frame.index)
    pandas.testing.assert_frame_equal(raykiln.predict(run, frame, times=3), expected)
    assert raykiln.evaluate(raykiln.load_model(run), frame) == {"largest": 13}


def test_a_path_with_an_equals_sign_or_brackets_is_a_path(here, run, tmp_path):
    table(tmp_path / "times=5.csv", x=[1])
    table(tmp_path / "year=2024/[a].csv", x=[2])
    answers = here.json("predict", "ten", "times=5.csv", "year=2024/[a].csv")["predictions"]
    assert [each["prediction"] for each in answers] == [11, 12]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict ten in.csv tims=2", "tims: unknown key. Did you mean times?"),
        ("predict ten in.csv times=many", "times: expected a whole number"),
        ("predict ten in.csv keep=y", "'y'"),
        ("predict ten times=2", "No input is given"),
        ("predict ten gone.csv", "gone.csv matches no file"),
        ("predict ten empty.csv", "There is no row in empty.csv"),
        ("predict ten cut.npz", "cut.npz: This is not a whole .npz file"),
        ("predict ten objects.npy", "holds Python objects"),
        ("predict ten in.csv -o out.txt", "has no ending of a table"),
        ("predict ten in.csv -o s3://bucket/out.csv", "a file on this machine"),
        ("predict in.csv in.csv", "in.csv is no export"),
        ("predict models:/ten in.csv", "Write models:/NAME@alias"),
        ("predict counted in.csv", "Runs of kind counter have no model"),
        ("eval ten", "scored on data, and none is given"),
    ],
)
def test_a_mistake_is_named(here, run, tmp_path, words, message):
    table(tmp_path / "in.csv", x=[1])
    table(tmp_path / "empty.csv", x=[])
    np.save("objects.npy", np.array([{}]))
    np.savez("cut.npz", x=np.arange(100))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:-200])
    if "counted" in words:
        raykiln.run({"kind": "counter", "name": "counted"}, local=True)
    assert message in here(*words.split(), code=2).stderr


def test_files_that_order_their_columns_differently_reach_the_model_in_one_order(tmp_path):
    class FirstColumn(sdk.Model):
        save = load = evaluate = None

        def predict(self, batch):
            return list(batch[next(iter(batch))])

    files = [table(tmp_path / "one.csv", a=[1], b=[2]), table(tmp_path / "two.csv", b=[4], a=[3]), tmp_path / "c.npz"]
    np.savez(files[2], b=[6], a=[5])
    assert raykiln.predict(FirstColumn(), files)["prediction"].tolist() == [1, 3, 5]
