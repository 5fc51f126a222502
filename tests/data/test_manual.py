"""The example and the keys of docs/tables.md are the product's."""

import re
from pathlib import Path

import pandas as pd
import pytest

from raykiln import sdk
from raykiln.data.settings import PredictiveData

MANUAL = (Path(__file__).parents[2] / "docs/tables.md").read_text()


def test_the_example_predicts_in_the_users_unit(save, tmp_path, monkeypatch):
    save("area;price\n" + "".join(f"{area},5;{1000 * area + 500}\n" for area in range(20, 420)), "sales.csv")
    save("area\n300\n100\n", "new.csv")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], {})
    assert pd.read_csv("predictions.csv").to_dict("list") == {"prediction": pytest.approx([3e5, 1e5], rel=0.01)}


def test_it_lists_every_key_and_only_names_that_the_sdk_has():
    keys, names = MANUAL.split("## In a kind")
    assert set(re.findall(r"^\| `(?:data\.)?(\w+)` \|", keys, re.MULTILINE)) == set(PredictiveData.model_fields)
    listed = re.findall(r"`(\w+)", "".join(re.findall(r"^\| (`.*?) \|", names, re.MULTILINE)))
    assert listed and set(listed) <= set(sdk.__all__)
