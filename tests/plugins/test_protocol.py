"""What follows from a kind's model class, in each of its forms."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas
import pytest

import raykiln
from raykiln import InputError
from raykiln.kinds import Kind, Served, serve
from raykiln.plugins.models import model_files, open_model
from raykiln.plugins.protocol import FileModel, Model
from raykiln.plugins.serving import as_model
from raykiln.spec.job import Job
from raykiln.storage.store import Store
from support.released import FIXTURES, copy_released

KIND = Kind("some", "", Job, "", "")
MANUAL = Path(__file__).parents[2] / "docs/models.md"


class Unsaved(Model):
    def save(self, folder):
        raise NotImplementedError

    @classmethod
    def load(cls, folder):
        raise NotImplementedError

    def evaluate(self, batches):
        raise NotImplementedError


@dataclass
class Shout:
    text: str

    def save(self, path):
        path.write_text(self.text)

    def summary(self):
        return {"letters": len(self.text)}


class Shouter(Unsaved, FileModel):
    WRITES = (".txt",)

    def predict(self, file, *, marks: list[str] | None = None):
        return Shout(file.read_text().upper() + "".join(marks or ()))


class Sorter(Unsaved):
    def predict(self, batch):
        return batch.sort_values("x").rename(columns={"x": "prediction"})


class Rebuilder(Unsaved):
    def predict(self, batch):
        return pandas.DataFrame({"prediction": batch["x"].tolist()})


class Totaller(Unsaved):
    BATCH_ROWS = None

    def predict(self, batch):
        return [batch["x"].sum()]


def test_the_manuals_model_predicts_scores_and_is_served(tmp_path):
    exec(
        re.search(r"^class Line\(.*?(?=```)", MANUAL.read_text(), re.DOTALL | re.MULTILINE)[0],
        scope := {"Model": Model},
    )
    scope["Line"](2.0).save(Store(tmp_path))
    (data := tmp_path / "in.csv").write_text("x,y\n3,5\n1,5\n")
    model = scope["Line"].load(Store(tmp_path))
    assert raykiln.predict(model, data, scale=2)["prediction"].tolist() == [12, 4]
    assert raykiln.evaluate(model, data) == {"mae": 2}
    served = serve(KIND, model)
    assert served.params == {"scale": 1.0}
    assert served.predict(pandas.read_csv(data), scale=3.0)["prediction"].tolist() == [18, 6]


@pytest.mark.parametrize("model", [Sorter(), Rebuilder()])
def test_rows_come_back_in_their_order_whichever_index_a_model_gives_them(tmp_path, model):
    (data := tmp_path / "in.csv").write_text("x\n3\n1\n2\n")
    for inputs in (data, pandas.read_csv(data).set_axis([7, 7, 0])):
        assert raykiln.predict(model, inputs)["prediction"].tolist() == [3, 1, 2]


def test_a_model_without_batches_gets_each_file_whole(tmp_path):
    for name, rows in (("a", 9000), ("b", 2)):
        pandas.DataFrame({"x": [1] * rows}).to_csv(tmp_path / f"{name}.csv", index=False)
    assert raykiln.predict(Totaller(), tmp_path / "*.csv")["prediction"].tolist() == [9000, 2]


def test_a_file_model_is_served_with_bytes_and_its_keys_as_text():
    served = serve(KIND, Shouter())
    files = pandas.DataFrame({"file": ["../../a.md"], "content": [b"hi"]})
    assert served.predict(files, **served.params).to_dict("records") == [
        {"file": "a.txt", "content": b"HI", "letters": 2}
    ]
    assert served.predict(files, marks="['!', '?']")["content"].tolist() == [b"HI!?"]


def test_two_inputs_never_share_an_output(tmp_path):
    for name in ("a.md", "a.rst"):
        (tmp_path / name).write_text(name)
    with pytest.raises(InputError, match=r"a\.md and .*a\.rst would both become"):
        raykiln.predict(Shouter(), tmp_path / "a.*", tmp_path / "out")
    assert [each.text for each in raykiln.predict(Shouter(), tmp_path / "a.*")] == ["A.MD", "A.RST"]


def serve_a_number(number):
    return Served(np.zeros(1), lambda inputs, power: inputs * number**power, {"power": 1})


def test_a_kind_that_has_only_the_hooks_predicts_as_in_the_registry(monkeypatch):
    monkeypatch.setattr(raykiln, "serve_a_number", serve_a_number, raising=False)
    model = as_model(replace(KIND, serve="raykiln:serve_a_number"), 3)
    assert raykiln.predict(model, np.arange(3), power=2)["prediction"].tolist() == [0, 9, 18]
    with pytest.raises(InputError, match="cannot be scored"):
        raykiln.evaluate(model, np.arange(3))


def test_a_reference_gives_the_model_or_its_files_wherever_it_is(tmp_path):
    stored = copy_released(tmp_path / "stored")
    finished, stopped = (raykiln.open_run("mesh", storage=stored / each).dir for each in ("finished", "runs"))
    errors = []
    for reference in map(str, (finished, stored / "exports/mesh", stored / "registered/mesh", stopped)):
        model = open_model(reference)
        with model_files(reference) as folder:
            again = type(model).load(folder)
        errors.append(model.evaluate([FIXTURES / "data/0.npz"])["rel_l2"])
        assert again.evaluate([FIXTURES / "data/0.npz"])["rel_l2"] == errors[-1]
    assert errors[0] == errors[1] == errors[2] != errors[3]
