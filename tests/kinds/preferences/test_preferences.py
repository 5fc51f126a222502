import choix
import numpy as np
import pandas as pd
import pytest
import simulations

import raykiln
from support.table_runs import job_on, refusal, run_on, with_cell

KIND, SCORES = "preferences", np.linspace(-1.5, 1.5, 6)
VOTES = simulations.comparisons(SCORES, 300, 0, ties=0.2)
JUDGE = """
from pathlib import Path

ASKED = Path({asked!r})

def ask(left, right):
    with ASKED.open("a") as file:
        print(left["name"], right["name"], file=file)
    if len(ASKED.read_text().splitlines()) == 12:
        raise TimeoutError("the rater is away")
    return "left" if left["size"] > right["size"] else "right"
"""


def rewards(run):
    model = raykiln.load_model(run)
    return dict(zip(model.names, model.rewards, strict=True))


def test_unit_weights_on_a_file_agree_with_choix_and_a_tie_is_half_a_win(tmp_path):
    run = run_on(tmp_path, KIND, {"files": VOTES})
    pairs = [(int(left[1:]), int(right[1:]), winner) for left, right, winner in VOTES.to_numpy()]
    # Each row counts twice, so that a tie can be one win for each side.
    twice = [
        pair
        for a, b, winner in pairs
        for pair in {"left": [(a, b)] * 2, "right": [(b, a)] * 2, "tie": [(a, b), (b, a)]}[winner]
    ]
    assert list(rewards(run).values()) == pytest.approx(choix.opt_pairwise(6, twice, alpha=1.0, tol=1e-10), abs=1e-6)
    assert (
        run.result["train_log_loss"]
        < run.result["log_loss"]
        == run.result["baselines"]["unweighted"]["log_loss"]
        < 0.69
    )
    assert pd.read_csv(run.folder.artifacts.path("next-pairs.csv")).to_numpy().tolist() == run.result["next_pairs"]
    assert (
        run.result["best"] == max(rewards(run), key=rewards(run).get)
        and run.result["best"] in run.result["next_pairs"][0]
    )


def test_the_crowds_judgements_have_the_known_scores(tmp_path, test_data):
    rows = pd.read_csv(test_data / "preferences/crowd-comparisons.csv").query("winner != 'tie'")
    run = run_on(tmp_path, KIND, {"files": rows.query("id % 5 != 4"), "group": "id"})
    assert raykiln.evaluate(run, rows.query("id % 5 == 4")) == pytest.approx(
        {"log_loss": 0.58918, "accuracy": 0.6952}, abs=1e-4
    )


def test_every_way_to_write_the_winner_gives_the_same_rewards(tmp_path):
    votes = VOTES.query("winner != 'tie'")
    left_won = votes["winner"] == "left"
    winners, losers = (votes["left"].where(each, votes["right"]) for each in (left_won, ~left_won))
    letters = {f"i{number}": letter for number, letter in enumerate("ABCDEF")}
    forms = [
        {"files": votes.assign(winner=np.where(left_won, "Model_A", "model_b"))},
        {"files": votes.assign(winner=winners).replace(letters)},
        {"files": votes.replace(letters).assign(winner=np.where(left_won, "A", "B"))},
        {"files": votes.assign(winner=winners.where(votes.index % 2 == 0, votes["winner"]))},
        {"files": votes.assign(winner=np.where(left_won, 0, 1)), "left_wins": 0},
        {"files": votes.assign(winner=np.where(left_won, "H", "A")), "left_wins": "H", "tie": "D"},
        {"files": pd.DataFrame({"won": winners, "lost": losers}), "left": "won", "right": "lost", "winner": "none"},
    ]
    expected = list(rewards(run_on(tmp_path, KIND, {"files": votes})).values())
    for data in forms:
        assert list(rewards(run_on(tmp_path, KIND, data)).values()) == pytest.approx(expected)


def test_a_flag_for_draws_beside_winners_and_losers_gives_ties(tmp_path):
    data = {"files": VOTES.assign(winner=1 * (VOTES["winner"] == "tie")), "left_wins": 0, "tie": 1}
    assert raykiln.check(job_on(tmp_path, KIND, data), deep=True).plan["ties"] == sum(VOTES["winner"] == "tie")


def test_weights_blunt_false_answers_about_an_item_that_is_new(tmp_path):
    lies = pd.DataFrame({"left": ["new"] * 5, "right": "i0", "winner": "left"})
    data = {"files": pd.concat([VOTES, lies])}
    plain, weighted = (rewards(run_on(tmp_path, KIND, data, corruptions=each)) for each in (0, 20))
    assert weighted["new"] < plain["new"] - 0.3


def test_features_score_new_items_and_an_unknown_name_is_refused(tmp_path):
    items = pd.DataFrame({"name": [f"i{each}" for each in range(6)], "price": 5000 - 1000 * SCORES})
    run = run_on(tmp_path, KIND, {"files": simulations.comparisons(SCORES, 2000, 0), "items": items})
    assert raykiln.predict(run, pd.DataFrame({"price": [5000, 3000]}))["prediction"].tolist() == pytest.approx(
        [0, 2], abs=0.2
    )
    pairs = pd.DataFrame({"left": ["i0", "i9"], "right": ["i5", "i0"]})
    with pytest.raises(raykiln.InputError, match=r"Row 2 has 'i9'.*unseen=average"):
        raykiln.predict(run, pairs)
    assert raykiln.predict(run, pairs, unseen="average")["prediction"].tolist() == ["right", "left"]


def test_features_that_say_nothing_do_not_spoil_the_ranking(tmp_path):
    items = pd.DataFrame({"name": [f"i{each}" for each in range(6)], "year": [3, 1, 2, 2, 1, 3]})
    plain, described = (run_on(tmp_path, KIND, {"files": VOTES} | each).result for each in ({}, {"items": items}))
    assert described["own_scores"] > 0 and described["log_loss"] < plain["log_loss"] + 0.01


def test_a_judge_goes_on_from_a_file_repeats_no_pair_too_often_and_its_shares_are_read_back(tmp_path):
    (tmp_path / "shares.py").write_text("def ask(left, right):\n    return 0.5 + (left['size'] - right['size']) / 20\n")
    items = pd.DataFrame({"name": list("abcde"), "size": [3, 1, 9, 2, 5], "language": ["en", "de"] * 2 + ["en"]})
    data, keys = {"items": items, "features": "language"}, {"judge": f"{tmp_path}/shares.py:ask", "repeats": 2}
    first = run_on(tmp_path, KIND, data, rounds=12, **keys)
    second = run_on(tmp_path, KIND, data | {"files": str(first.folder.artifacts.path("comparisons.jsonl"))}, **keys)
    whole = run_on(tmp_path, KIND, data, **keys)
    assert [each.result["questions"] for each in (first, second, whole)] == [12, 8, 20]
    assert len(second.folder.artifacts.path("comparisons.jsonl").read_text().splitlines()) == 20
    assert rewards(second) == pytest.approx(rewards(whole)) and whole.result["best"] == "c"


def test_sets_of_items_that_never_met_are_named(tmp_path):
    apart = pd.concat([VOTES, VOTES.replace({f"i{each}": f"j{each}" for each in range(6)})])
    assert "2 sets" in run_on(tmp_path, KIND, {"files": apart}).warnings()[0]


def test_a_judge_that_fails_is_asked_no_finished_question_again(tmp_path):
    (tmp_path / "rater.py").write_text(JUDGE.format(asked=str(asked := tmp_path / "asked.txt")))
    items = pd.DataFrame({"name": list("abcdef"), "size": [3, 1, 9, 2, 5, 4]})
    job = job_on(tmp_path, KIND, {"items": items, "features": []}, judge=f"{tmp_path}/rater.py:ask", rounds=40)
    with pytest.raises(raykiln.RunFailed, match="the rater is away") as raised:
        raykiln.run(job, local=True)
    history = raised.value.run.folder.artifacts.path("comparisons.jsonl")
    assert len(history.read_text().splitlines()) == 11
    (tmp_path / "rater.py").write_text(JUDGE.format(asked=str(asked)) + "# Mended.\n")
    run = raykiln.resume(raised.value.run, local=True, new_code=True)
    questions = [line.split() for line in asked.read_text().splitlines()]
    assert len(questions) == 41 and all(left != right for left, right in questions)
    assert run.result["best"] == "c" and run.result["log_loss"] < 0.6
    assert run_on(tmp_path, KIND, {"files": str(history)}).result["best"] == "c"


@pytest.mark.parametrize(
    ("data", "keys", "words"),
    [
        ({"files": with_cell(VOTES, 3, "winner", "maybe")}, {}, "files.csv:5 has 'maybe'"),
        ({"files": with_cell(VOTES, 3, "left", None)}, {}, "files.csv:5 has an empty cell"),
        ({"files": VOTES.assign(winner=[0, 1] * 150)}, {}, "set data.left_wins"),
        ({"files": VOTES.assign(winner="tie")}, {}, "is a tie"),
        ({"files": VOTES.head(4)}, {}, "has 4 comparisons"),
        ({"files": VOTES.drop(columns="right")}, {}, "no column 'right'"),
        ({"files": VOTES, "items": pd.DataFrame({"name": ["i0", "i1"]})}, {}, "of data.items lacks it"),
        ({"files": VOTES}, {"simulator": {}}, "Keep one"),
    ],
)
def test_comparisons_that_cannot_be_read_are_refused(tmp_path, data, keys, words):
    assert words in refusal(tmp_path, KIND, data, **keys)


def test_two_spellings_of_an_item_are_pointed_out(tmp_path):
    job = job_on(tmp_path, KIND, {"files": with_cell(VOTES, 0, "left", "I1")})
    assert "both 'I1' and 'i1'" in raykiln.check(job, deep=True).warnings[0]
