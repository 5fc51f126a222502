"""`compare`, on run folders made by hand."""

from html.parser import HTMLParser

import pytest

from raykiln.launch.checking import load_job
from support.runs import make_run

NASTY = '<script>alert(1)</script> $x^$ & "q"'


@pytest.fixture
def runs(cli):
    def finished(name, lr, seed, losses, **others):
        values = {
            "kind": "llm.pretrain",
            "name": name,
            "seed": seed,
            "data": {"files": "stdlib:os.py"},
            "optimizer": {"lr": lr},
        }
        folder = make_run(
            cli.home / "runs", load_job(values | others).job, status="succeeded", result={"val_loss": losses[-1]}
        )
        with folder.journal(1) as journal:
            for step, loss in enumerate(losses, start=1):
                journal.log(10 * step, {"val/loss": loss})
        return folder.store.root.name

    slow = [finished("slow", 1e-4, seed, [5, 4, 3 + seed]) for seed in (0, 1)]
    return [*slow, finished(NASTY, 1e-3, 0, [4, 3.4, 2], tags={"note": NASTY})]


def test_it_shows_what_differs_the_spread_and_the_steps_to_a_common_loss(cli, runs):
    table = cli.json("compare", *runs)
    slow, fast = table["rows"]
    assert (slow["settings"], slow["runs"]) == ({"optimizer.lr": 1e-4, "tags.note": None}, runs[:2])
    assert slow["results"]["val_loss"] == pytest.approx({"mean": 3.5, "spread": 0.5**0.5})
    assert (table["common_level"], slow["steps_to_common_level"], fast["steps_to_common_level"]) == (3.5, 30, 20)
    printed = cli("compare", *runs).stdout
    assert "3.5 ± 0.71" in printed and "model.width" not in printed


def test_the_page_is_whole_in_itself_and_names_stay_text(cli, runs):
    cli("compare", *runs, "--html", "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((cli.cwd / "page.html").read_text())
    assert texts.count(NASTY) == 2 and "script" not in dict(tags)
    assert [attributes["src"][:18] for _, attributes in tags if {"src", "href"} & set(attributes)] == [
        "data:image/svg+xml"
    ]
