"""The parsers give the right value for what is valid, and for anything else a value or an InputError, quickly."""

import contextlib
import json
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
# Without likely cases among the wild ones, nearly all would end at the first check.
likely = st.integers(1, 200).map(str)
parts = st.lists(texts, max_size=3) | st.lists(likely, min_size=2, max_size=2).map(lambda two: sorted(two, key=int))
spaces = st.builds("{}({})".format, st.sampled_from(FORMS), parts.map(",".join))
names = st.text("abxyz_019", min_size=1, max_size=6)
integers, floats = st.integers(-(10**18), 10**18), st.floats(-1e300, 1e300)
labels = st.text(
    st.characters(categories=["L", "N"], max_codepoint=0xFFFF) | st.sampled_from("#:,'\"\\[{*"), min_size=1, max_size=12
)
plain_values = st.recursive(
    st.none() | st.booleans() | integers | floats | labels,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=6,
)


def spelled(value):
    """As JSON, which is YAML too. Unlike ==, it tells 1 from 1.0 and from true."""
    return json.dumps(value, ensure_ascii=False)


def accepted_share(cases, check, examples):
    """`check` may raise an InputError, and nothing else."""
    accepted = []

    @settings(max_examples=examples)
    @given(cases)
    def attempt(case):
        accepted.append(False)
        with contextlib.suppress(InputError):
            check(case)
            accepted[-1] = True

    attempt()
    return sum(accepted) / len(accepted)


@given(st.lists(names, min_size=1, max_size=3).map(".".join), plain_values)
def test_a_valid_override_gives_its_key_and_value(key, value):
    assert spelled(parse_override(f"{key}={spelled(value)}")) == spelled([key, value])


@given(st.dictionaries(names, plain_values, min_size=1, max_size=4), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_valid_file_gives_its_values_and_their_lines(values, encoding):
    text = "".join(f"{key}: {spelled(value)}\n" for key, value in values.items())
    document = parse_document(text.encode(encoding), "job.yaml", Path())
    assert spelled(document.values) == spelled(values)
    assert [document.places[key] for key in values] == [f"job.yaml:{line + 1}" for line in range(len(values))]


ENDS = {"uniform": floats, "loguniform": st.floats(1e-30, 1e30), "randint": integers}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=40)
@given(data=st.data())
def test_a_valid_space_gives_its_values(form, data):
    if form in ENDS:
        values = sorted(data.draw(st.sets(ENDS[form], min_size=2, max_size=2)))
    else:
        values = data.draw(st.lists(plain_values, min_size=1, max_size=4, unique_by=spelled))
    text = f"{form}({spelled(values)[1:-1]})"
    axis = parse_axis(text, Path(), "key")
    assert (axis.form, spelled(axis.values)) == (form, spelled(values))
    assert with_spaces([f"key={text}"]) == {"tune.space.key": text}


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["kind"])
@settings(max_examples=25)
@given(seed=st.integers(0, 2**31 - 1), retries=st.integers(0, 9), tag=labels, minutes=st.integers(1, 10_000))
def test_valid_overrides_change_their_keys_and_no_other(job, seed, retries, tag, minutes):
    words = [f"seed={seed:_}", f"retries={retries:03}", f"tags.a={spelled(tag)}", f"time_limit={minutes}m"]
    changes = {"seed": seed, "retries": retries, "tags": {"a": tag}, "time_limit": f"{minutes}m"}
    assert load_job(job, words).job.values() == load_job(job).job.values() | changes


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["kind"])
def test_every_key_accepts_its_own_value(job):
    values = load_job(job).job.values()

    def words(section, prefix):
        for name, value in section.items():
            yield from (
                words(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}={spelled(value)}"]
            )

    assert load_job({"kind": job["kind"]}, list(words(values, ""))).job.values() == values


def test_any_word_is_an_override_or_refused():
    def check(word):
        key, _ = parse_override(word)
        assert key == word.partition("=")[0].strip()
        assert all(key.split("."))
        assert len(with_spaces([word])) == 1

    words = st.builds("{}={}".format, texts, texts | spaces) | st.builds("{}={}".format, names, texts | spaces) | texts
    assert 0.1 < accepted_share(words, check, 150) < 1


def test_any_text_is_a_space_that_can_be_drawn_from_or_refused():
    def check(text):
        axis = parse_axis(text, Path(), "key")
        value = axis.draw(random.Random(0))
        assert axis.size >= 1
        assert axis.values[0] <= value <= axis.values[1] if axis.is_range else value in axis.values

    assert 0.1 < accepted_share(st.sampled_from([spaces, texts]).flatmap(lambda each: each), check, 400) < 1


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job["kind"])
def test_any_value_of_any_key_gives_a_job_or_is_refused(job):
    def check(word):
        assert load_job(job, [word]).job.values()["kind"] == job["kind"]

    keys = st.sampled_from(sorted(setting_keys(find_kind(job["kind"])[0].job)))
    forms = (("{}={}", texts), ("{}={}", likely), ("tune.space.{}={}", spaces))
    words = st.one_of(st.builds(form.format, keys, values) for form, values in forms)
    assert 0.1 < accepted_share(words, check, 400) < 1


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
