"""Whatever a user types, the parsers give a value or an InputError, and quickly."""

import contextlib
import random
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.plugins.interface import find_kind
from raykiln.spec.document import MAX_BYTES, parse_document
from raykiln.spec.overrides import parse_override, with_spaces
from raykiln.spec.tune import FORMS, parse_axis
from raykiln.spec.validation import setting_keys

JOBS = [
    {"kind": "llm.pretrain", "data": {"files": "a.txt"}},
    {"kind": "mesh.transolver", "data": {"train": "a.vtu", "targets": ["p"]}},
    {"kind": "psro", "game": {"name": "kuhn_poker"}},
    {"kind": "robust-rl", "env": {"name": "garnet"}},
]
PIECES = [
    *"[]{}(),:\"'&*!#|>-?=.\\ \n\t\0%@~/",
    "<<: ",
    "&a ",
    "*a",
    "!!int ",
    "null",
    "true",
    "auto",
    "é",
    "\udcff",
    "a",
]
PIECES += ["0", "1", "-1", "0.5", "1e308", "1e999", "1e-320", "9" * 90, "9" * 400, "nan", ".inf", "1_0", "10m", "~x/"]
scraps = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
texts = scraps | st.sampled_from(PIECES) | st.text(max_size=30)
spaces = st.builds(
    lambda form, parts: f"{form}({','.join(parts)})", st.sampled_from(FORMS), st.lists(texts, max_size=3)
)


@given(texts | st.builds("{}={}".format, texts, texts | spaces))
def test_any_word_is_an_override_or_refused(word):
    with contextlib.suppress(InputError):
        key, _ = parse_override(word)
        assert all(key.split("."))
        assert len(with_spaces([word])) == 1


@settings(max_examples=400)
@given(spaces | texts)
def test_any_text_is_a_space_that_can_be_drawn_from_or_refused(text):
    with contextlib.suppress(InputError):
        axis = parse_axis(text, Path(), "key")
        value = axis.draw(random.Random(0))
        assert axis.size >= 1
        assert axis.values[0] <= value <= axis.values[1] if axis.is_range else value in axis.values


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["kind"])
@settings(max_examples=400)
@given(data=st.data())
def test_any_value_of_any_key_gives_a_job_or_is_refused(job, data):
    key = data.draw(st.sampled_from(sorted(setting_keys(find_kind(job["kind"])[0].job))))
    word = data.draw(
        st.builds("{}={}".format, st.just(key), texts) | st.builds(f"tune.space.{key}={{}}".format, spaces)
    )
    with contextlib.suppress(InputError):
        assert load_job(job, [word]).job.values()["kind"] == job["kind"]


def laughs(template):
    return "a0: &a0 {x: 1}\n" + "".join(template.format(n=n, before=f"*a{n - 1}, " * 9) for n in range(1, 25))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (MAX_BYTES + 1), "1 MiB"),
        ("a: " + "[" * 500_000, "32 levels"),
        ("a: " + "{a: " * 200_000, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        (laughs("a{n}: &a{n} [{before}]\n"), "100,000 values"),
        (laughs("a{n}: &a{n} {{<<: [{before}]}}\n"), "100,000 values"),
        ("a: [" + "1," * 500_000 + "]", "100,000 values"),
        (f"a: &a {'x' * 500_000}\nb: [" + "*a," * 50_000 + "]", "aliases expanded"),
    ],
    ids=["size", "lists", "sections", "cycle", "aliases", "merges", "values", "long text"],
)
def test_a_file_past_a_limit_is_refused_without_being_expanded(text, words):
    started = time.process_time()
    with pytest.raises(InputError, match=words):
        parse_document(text.encode(), "job.yaml", Path())
    assert time.process_time() - started < 5  # Expanded, these would take hours or all memory.


@pytest.mark.parametrize("section", ["", "train", "resources"])
def test_only_the_first_of_very_many_mistakes_are_worded(section):
    unknown = {f"key_{number}": 1 for number in range(40_000)}
    job = {"kind": "llm.pretrain", "data": {"files": "a"}} | ({section: unknown} if section else unknown)
    with pytest.raises(InputError, match="39,980 more mistakes") as caught:
        load_job(job)
    assert len(caught.value.problems) == 21
