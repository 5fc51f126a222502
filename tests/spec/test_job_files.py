# ruff: noqa: E501
import functools
import glob
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_document, load_job
from raykiln.spec.document import read_document
from raykiln.spec.validation import setting_keys
from raykiln.spec.values import seconds
from support.runs import make_run

ROOT = Path(__file__).parents[2]
CLEAN = """\
kind: llm.pretrain
name: café
data:
  files: ["books/*.txt"]
model:
  width: 128
optimizer:
  lr: 0.0003
train:
  steps: 50000
  batch: 10
"""


@pytest.fixture
def job_file(tmp_path, prose):
    folder = tmp_path / "mes données [2]"
    (folder / "books").mkdir(parents=True)
    (folder / "books/a.txt").write_bytes(prose.read_bytes())

    def write(content=CLEAN):
        (folder / "job.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / "job.yaml"

    return write


SAVED_FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "exponents": CLEAN.replace("0.0003", "3e-4").replace("50000", "5e4").replace("h: 10", "h: 1E1"),
    "underscores": CLEAN.replace("50000", "50_000"),
    "leading zero": CLEAN.replace("h: 10", "h: 010"),
    "one pattern": CLEAN.replace('["books/*.txt"]', "books/*.txt"),
    "empty sections": f"---\n{CLEAN}resources:\nseed: null\n",
    "merge": CLEAN.replace("  batch: 10\n", "  <<: {batch: 10, steps: 1}\n"),
    "trailing tabs": CLEAN.replace("\n", "\t\n").replace("lr: ", "lr:\t"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_job_reads_the_same_however_it_was_saved(job_file, form):
    expected = raykiln.check(job_file()).to_json()
    assert (expected["job"]["optimizer"]["lr"], expected["plan"]["files"]) == (3e-4, 1)
    assert raykiln.check(job_file(SAVED_FORMS[form])).to_json() == expected


MISTAKES = [
    ("width: 128", "widht: 128", "6 model.widht: unknown key. Did you mean width?"),
    ("width: 128", "steps: 5", "6 model.steps: unknown key. Did you mean train.steps?"),
    ("name: café", "train.zero: 1", "2 train.zero: unknown key. A job file nests its keys"),
    ("width: 128", "width: wide", '6 model.width: expected a whole number, got "wide".'),
    ("width: 128", "width: true", "6 model.width: expected a number, got true."),
    ("width: 128", "width: 130", "6 model.width: 130 does not divide into model.heads (4). Try 128 or 136."),
    ("width: 128", "kv_heads: 3", "6 model.kv_heads: 3 does not divide model.heads (4). Try one of 1, 2, 4."),
    ("width: 128", "family: lama", '6 model.family: expected llama or gpt2, got "lama". Did you mean llama?'),
    ("width: 128", "preset: llama-1b", "6 model.preset: there is no preset 'llama-1b'. Did you mean llama-1.1b?"),
    ("width: 128", "bias: true", "6 model.bias: does not apply to llama."),
    ("50000", "50,000", '10 train.steps: expected a whole number, got "50,000". Write numbers like 50_000'),
    ("50000", "1.5", "10 train.steps: expected a whole number, got 1.5."),
    ("50000", "0", "10 train.steps: expected at least 1, got 0."),
    ("batch: 10", "steps: 9", "11 train.steps: duplicate key, first set on line 10. Keep one."),
    ("batch: 10", "micro_batch: big", '11 train.micro_batch: expected a whole number or auto, got "big".'),
    ("name: café", "resources: {workers: 4}", "11 train.batch: 10 cannot be split evenly over resources.workers (4). Try 8 or 12."),
    ("name: café", "resources: {workers: [2, 1]}", "2 resources.workers: the range is reversed. Write [1, 2]."),
    ("name: café", "resources: {gpus_per_worker: 8}", "2 resources.gpus_per_worker: a worker drives one GPU."),
    ("name: café", "time_limit: 90", "2 time_limit: expected a time such as 90s"),
    ("name: café", "checkpoint: {every: 0}", "2 checkpoint.every: expected at least 1, got 0."),
    ("name: café", "tags: {a@b: c}", "2 tags.a@b: MLflow takes letters"),
    ("name: café", "env: {secrets: [A=hunter2]}", "2 env.secrets.0: expected the name of an environment variable"),
    ("lr: 0.0003", "lr: 1e999", "8 optimizer.lr: expected a finite number"),
    ("lr: 0.0003", "warmup_steps: 5000", "8 optimizer.warmup_steps: the emb block warms up 10 x 5000 steps, which must end before train.steps (50000). Use 4999"),
    ("lr: 0.0003", "blockwise: {embed: 3}", "8 optimizer.blockwise.embed: unknown key. Did you mean emb?"),
    ("lr: 0.0003", "blockwise: {qk: -1}", "8 optimizer.blockwise.qk: expected more than 0, got -1."),
    ("llm.pretrain", "llm.pretrian", "1 kind: there is no kind 'llm.pretrian'. Did you mean llm.pretrain?"),
    ("books/*.txt", "books/*.text", "books/*.text matches no file"),
    ('"books/*.txt"', "*.txt", "Quote a pattern that starts with *"),
    ("  width", "\twidth", "Indent with spaces, not tabs."),
    ('data:\n  files: ["books/*.txt"]\n', "", "job.yaml data: is required."),
    ("café", "!!python/object/apply:os.getcwd []", "2 name: YAML tags are not read."),
    ("name: café", "tags: &a {b: *a}", "may nest 32 levels"),
]  # fmt: skip


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[case[1][:30] for case in MISTAKES])
def test_a_mistake_is_named_with_its_line_key_and_fix(job_file, old, new, message):
    path = job_file(CLEAN.replace(old, new))
    with pytest.raises(InputError) as caught:
        raykiln.check(path)
    assert str(caught.value).startswith(str(path))
    assert message in str(caught.value)
    assert len(caught.value.problems) == 1


def test_all_mistakes_of_type_are_reported_together(job_file):
    with pytest.raises(InputError) as caught:
        load_job(job_file(CLEAN.replace("width", "wide").replace("0.0003", "fast")))
    assert [problem.key for problem in caught.value.problems] == ["model.wide", "optimizer.lr"]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-32", 1), ("utf-32-be", 1), ("utf-16-le", 1)])
def test_a_job_file_in_another_encoding_names_the_line_and_the_fix(job_file, encoding, line):
    with pytest.raises(InputError, match=rf"job.yaml:{line}: this is not UTF-8.*Save the file as UTF-8"):
        load_job(job_file(CLEAN.encode(encoding)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("new", "message"),
    [("\twidth", ":6: .*Indent with spaces"), ("  wi\x1bdth", r":6: holds the control character U\+001B")],
)
def test_an_invisible_mistake_is_named_in_either_encoding(job_file, encoding, new, message):
    with pytest.raises(InputError, match=message):
        load_job(job_file(CLEAN.replace("  width", new).encode(encoding)))


def test_an_alias_bomb_is_refused(job_file):
    lines = ["a0: &a0 [x, x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))]
    with pytest.raises(InputError, match="aliases expanded"):
        load_job(job_file("\n".join(lines)))


def test_deep_nesting_is_refused(job_file):
    with pytest.raises(InputError, match="32 levels"):
        load_job(job_file("a: " + "[" * 500_000))


def test_text_stays_as_it_was_spelled_and_survives_the_run_folder(job_file, tmp_path):
    tags = {"version": "1.10", "agent": "007", "country": "no", "rate": "1e3", "flag": "true", "at": "12:30"}
    written = ", ".join(f"{key}: {value}" for key, value in tags.items())
    job = load_job(job_file(f"{CLEAN}tags: {{{written}}}\n"), ["name=#1: a [b]", "optimizer.eps=1e-9"]).job
    assert (job.tags, job.name) == (tags, "#1: a [b]")
    assert load_document(make_run(tmp_path, job).job_document()).job == job


def test_paths_start_at_the_job_file_and_in_an_override_at_the_current_folder(job_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = job_file()
    assert load_job(path).job.data.files == [f"{glob.escape(str(path.parent))}/books/*.txt"]
    for override in ("data.files=*.txt", "data.files=['*.txt']", "data={files: '*.txt'}"):
        assert load_job(path, [override]).job.data.files == [f"{tmp_path}/*.txt"]


def test_brackets_in_an_existing_folder_are_not_wildcards(job_file):
    assert raykiln.check(job_file(), [f"data.files={job_file().parent}/*/a.txt"]).plan["files"] == 1


def test_keys_that_undo_a_preset_give_a_warning(job_file):
    assert "also sets width 128" in raykiln.check(job_file(), ["model.preset=llama-0.25b"]).warnings[0]
    assert not raykiln.check(job_file(), ["model={preset: llama-0.25b, context: 256}"]).warnings


def test_overrides_set_refine_and_reset(job_file):
    job = load_job(job_file(), ["optimizer.blockwise=true", "optimizer.blockwise.qk=2", "train.batch=null"]).job
    assert (job.optimizer.ratios()["qk"], job.train.batch) == (2, 24)
    with pytest.raises(InputError, match=r"^override train.step: unknown key. Did you mean steps"):
        load_job(job_file(), ["train.step=3"])
    with pytest.raises(InputError, match="Write key=value"):
        load_job(job_file(), ["train.steps"])


KEYS = [key for kind in raykiln.list_kinds() for key in setting_keys(kind.job)]
WORDS = st.text("[]{}'\"\\:,&*!<?-_ .e01aU\0\n~", max_size=10) | st.text(max_size=5) | st.integers().map(str)


@given(st.lists(st.tuples(st.sampled_from(KEYS) | WORDS, WORDS), min_size=1, max_size=3))
def test_any_override_gives_a_job_or_an_input_error(pairs):
    try:
        job = load_job({"kind": "llm.pretrain", "data": {"files": "a"}}, [f"{key}={text}" for key, text in pairs]).job
    except InputError as error:
        assert all(problem.message for problem in error.problems)
    else:
        assert load_job(job.values()).job == job


def test_durations():
    assert [seconds(text) for text in ("90s", "1.5m", "1h30m", "2d")] == [90, 90, 5400, 172_800]


@functools.cache
def validator(kind=None):
    jsonschema.Draft202012Validator.check_schema(schema := raykiln.schema(kind))
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/**/*.yaml")), ids=lambda path: path.name)
def test_every_shipped_job_is_valid_and_fits_the_schema(path):
    written = read_document(path).values
    jobs = [each.job for each in raykiln.check(path).reports.values()] if "jobs" in written else [load_job(path).job]
    validator().validate(written)
    for job in jobs:
        validator(job.kind).validate(job.values() if "jobs" in written else written)
        for schema in (validator(), validator(job.kind)):
            schema.validate(job.values())
            assert not schema.is_valid(job.values() | {"resources": {"wrokers": 1}})
