"""Each check of the suite fails on a kind that is broken in its way, and no other check does."""

import re
from pathlib import Path

import pytest

from raykiln.testing import CHECKS, check_kind

HERE = Path(__file__).parent
MANUAL = """
| Metric | Meaning | Only |
|---|---|---|
| `total` | The sum so far | |
| `rare/<name>` | | On some days |

| Result | Meaning |
|---|---|
| `total` | The sum |
"""
FLAWS = [
    ("bad_template", "check_template", "steps"),
    ("crashes", "check_template", "ZeroDivisionError"),
    ("no_objective", "check_template", "does not report its objective"),
    ("lenient", "check_wrong_key", "sidess in dice"),
    ("unseeded", "check_same_seed", "two runs of one seed differ"),
    ("one_seed", "check_other_seed", "the very same numbers"),
    ("deaf", "check_resume", "did not stop at a checkpoint"),
    ("forgetful", "check_resume", "differs from an unbroken one"),
    ("wrong_model", "check_model", "the loaded model scores total"),
    ("unscored", "check_model", "no Kind.score"),
    ("wrong_export", "check_export", "the export scores total"),
    ("export_in_memory", "check_export", "a fresh process could not"),
    ("unlisted", "check_manual", "does not list, under Metric: surprise"),
    ("silent", "check_manual", "lists under Result: total"),
]


@pytest.fixture
def conform(tmp_path, monkeypatch):
    """Install the dice with one flaw, and check them."""

    def conform(flaw):
        (metadata := tmp_path / "dice-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: dice\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[raykiln.kinds]\ndice = dice_kind:{flaw}\n")
        (tmp_path / "dice.md").write_text(MANUAL)
        monkeypatch.syspath_prepend(HERE)
        monkeypatch.syspath_prepend(tmp_path)
        return check_kind("dice", manual=tmp_path / "dice.md")

    return conform


@pytest.mark.parametrize("flaw", ["whole", "cannot_resume"])
def test_a_whole_kind_passes_every_check(conform, flaw):
    assert list(conform(flaw)) == ["check_predict", "check_evaluate"]


@pytest.mark.parametrize(("flaw", "check", "words"), FLAWS)
def test_a_flaw_fails_its_check(conform, flaw, check, words):
    with pytest.raises(AssertionError, match=f"{check}: .*{words}") as caught:
        conform(flaw)
    assert re.findall(r"^check_\w+", str(caught.value), re.MULTILINE) == [check]


def test_every_check_has_a_flaw():
    assert {check for _, check, _ in FLAWS} == {check.__name__ for check in CHECKS}


def test_the_first_releases_example_conforms_unchanged(monkeypatch):
    monkeypatch.syspath_prepend(HERE.parent / "fixtures/count-plugin")
    assert list(check_kind("count")) == [
        "check_other_seed",
        "check_model",
        "check_export",
        "check_predict",
        "check_evaluate",
        "check_manual",
    ]
