"""`raykiln predict` and `raykiln eval` give what the language model's own commands give."""

import json

import pandas
import pytest

import raykiln
from raykiln import InputError
from support.released import FIXTURES

EXPORT, TEXT = FIXTURES / "exports/llm", FIXTURES / "data/prose.txt"
PROMPTS = ["the ", "12", " a b"]


def test_each_prompt_gets_the_text_that_generate_gives(cli, tmp_path):
    here, options = cli.in_process(), ("--max-tokens", 9, "--seed", 3, "--temperature", 1.5)
    expected = [here.json("llm", "generate", EXPORT, "--prompt", each, *options)["completion"] for each in PROMPTS]
    (tmp_path / "in.txt").write_bytes("\r\n\r\n".join(PROMPTS).encode("utf-16"))
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"ask": each}) + "\n" for each in PROMPTS))
    pandas.DataFrame({"id": [1, 2, 3], "ask": PROMPTS}).to_csv(tmp_path / "in.csv", index=False, quoting=2)
    keys = "max_tokens=9", "seed=3", "temperature=1.5", "prompt_field=ask", "keep=ask"
    rows = here.json("predict", EXPORT, "in.txt", "in.jsonl", "in.csv", *keys)["predictions"]
    assert [(row["ask"], row["prediction"]) for row in rows] == list(zip(PROMPTS, expected, strict=True)) * 3


@pytest.mark.parametrize(("cell", "message"), [("", "an empty cell"), ("日本", "which the training text did not")])
def test_a_prompt_that_cannot_be_continued_is_named_by_its_line(tmp_path, cell, message):
    (path := tmp_path / "in.csv").write_text(f"id,prompt\n1,the\n2,{cell}\n")
    with pytest.raises(InputError, match=rf"in\.csv:3.*{message}"):
        raykiln.predict(EXPORT, path, max_tokens=1)


def test_both_evals_give_one_score_and_each_names_its_own_keys(cli, tmp_path):
    here = cli.in_process()
    (tmp_path / "[1].jsonl").write_text(json.dumps({"body": TEXT.read_text()}))
    scores = here.json("eval", EXPORT, "[1].jsonl", "text_field=body", "context=4")
    assert scores == here.json("llm", "eval", EXPORT, "*.jsonl", "--text-field", "body", "--context", 4)
    assert " text_field" in here("eval", EXPORT, "[1].jsonl", code=2).stderr
    assert " --text-field" in here("llm", "eval", EXPORT, "*.jsonl", code=2).stderr
    assert "raykiln export models:/m@a DIR" in here("llm", "generate", "models:/m@a", code=2).stderr
