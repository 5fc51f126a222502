"""A long run is read and written in pieces. The limits are made small here, and the answers come from brute force."""

import io
import json
import math
import random
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raykiln
from raykiln.checks.job import load_job
from raykiln.errors import InputError
from raykiln.reports.drawing import draw
from raykiln.reports.history import History
from raykiln.reports.parts import Chart, Report
from raykiln.runs import journal, logs, series
from raykiln.runs.journal import JournalReader, read_metrics
from raykiln.runs.logs import LogReader, LogWriter, read_tail
from raykiln.runs.series import Series, outline, read_last_points
from raykiln.storage.s3 import S3Store
from raykiln.storage.store import Store, open_store
from raykiln.terminal import columns, show
from support.runs import make_run


@pytest.fixture(autouse=True, scope="module")
def small_limits():
    limits = {
        journal: {"_READ_BYTES": 100, "_FULL_BYTES": 3000},
        logs: {"_READ_BYTES": 7, "_TAIL_READ_BYTES": 5, "_PART_BYTES": 1},
        series: {"_MOST_UNSORTED": 20, "_BLOCK_POINTS": 6, "_BYTES_IN_MEMORY": 200},
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, values in limits.items():
            for name, value in values.items():
                patch.setattr(module, name, value)
        patch.setattr("raykiln.cli.series._BATCH", 7)
        patch.setattr("raykiln.storage.store._sync", lambda path: None)
        yield


@pytest.fixture
def folder(tmp_path):
    return make_run(tmp_path / "runs", status="stopped")


@pytest.fixture
def reads(monkeypatch):
    """The size of each read from a folder."""
    sizes, read = [], Store.read

    def noting(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(Store, "read", noting)
    return sizes


def log(folder, attempt, steps, value=float):
    with folder.journal(attempt) as writer:
        for step in steps:
            writer.log(step, {"loss": value(step)})


@given(st.lists(st.tuples(st.integers(-5, 60), st.integers(0, 40), st.sampled_from("ab")), max_size=8))
def test_the_latest_value_of_each_step_wins_in_whatever_order_they_come(stretches):
    found, expected = Series(), {}
    for number, (first, length, name) in enumerate(stretches):
        for step in range(first, first + length):
            found.add(step, {name: number})
            expected.setdefault(name, {})[step] = number
    assert {name: list(points) for name, points in found.items()} == {
        name: sorted(points.items()) for name, points in expected.items()
    }


def test_merging_ends_at_a_size_and_a_live_reader_reads_no_byte_twice(folder, reads):
    writer, reader, steps, read = folder.journal(1), JournalReader(folder.metrics), [], 0
    for step in range(300):
        writer.log(step, {"loss": step})
        writer.flush()
        reads.clear()
        steps += (entry.step for entry in reader.new_entries())
        read += sum(reads)
    sizes = folder.metrics.files().values()
    assert steps == list(range(300)) and read == sum(sizes)
    assert max(sizes) < 3100 and len(sizes) < 25


def test_a_reader_goes_on_where_it_was_left_also_in_a_merged_segment(folder):
    writer, reader, steps = folder.journal(1), JournalReader(folder.metrics), []
    for step in range(120):
        writer.log(step, {"loss": step})
        if step % 2:
            writer.flush()
            steps.append(next(reader.new_entries()).step)
    assert steps + [entry.step for entry in reader.new_entries()] == list(range(120))


def test_a_failure_to_remove_merged_segments_loses_no_entry(folder, monkeypatch):
    monkeypatch.setattr(journal, "_MERGE_COUNT", 2)
    writer = folder.journal(1)
    for step in range(16):
        writer.log(step, {"loss": step})
        if step == 3:
            with mock.patch.object(Store, "remove", side_effect=OSError), pytest.raises(OSError):
                writer.flush()
        writer.flush()
    assert read_metrics(folder.metrics) == {"loss": [(step, step) for step in range(16)]}


def test_one_huge_segment_is_read_in_pieces(folder, reads):
    log(folder, 1, range(200))
    reads.clear()
    assert [entry.step for entry in JournalReader(folder.metrics).new_entries()] == list(range(200))
    assert max(reads) <= 100


def test_the_commands_print_what_the_whole_journal_holds(folder, cli):
    for attempt, steps in enumerate((range(1, 80), range(50, 130), range(40, 60)), start=1):
        with folder.journal(attempt) as writer:
            for step in steps:
                writer.log(step, {"loss": attempt / step} | ({'損失 "x"': step * 1e3} if step % 9 == 0 else {}))
    whole, run, cli = read_metrics(folder.metrics), folder.store, cli.in_process()
    assert cli("metrics", run, "--json").stdout == json.dumps(whole) + "\n"
    assert read_last_points(folder.metrics) == {name: points[-1:] for name, points in whole.items()}

    rows = [(str(step), *(show(dict(each).get(step)) for each in whole.values())) for step in range(1, 130)]
    assert cli("metrics", run, *whole).stdout == columns([("step", *whole), *rows]) + "\n"
    values = [value for _, value in whole["loss"]]
    summary = ["loss", *map(show, (129, values[0], values[-1], min(values), max(values)))]
    assert cli("metrics", run).stdout.splitlines()[1].split() == summary


@settings(max_examples=60)
@given(st.lists(st.text("aé\n\r", max_size=12), max_size=3), st.integers(0, 8))
def test_the_tail_is_the_last_lines_wherever_files_and_reads_end(tmp_path_factory, texts, count):
    store = Store(tmp_path_factory.mktemp("logs"))
    for attempt, text in zip((9, 999, 1000), texts, strict=False):
        store.append(f"attempt-{attempt:03}.log", text.encode())
    lines = io.StringIO("".join(texts), newline="").readlines()
    reader = LogReader(store, tail=count)
    assert "".join(reader.new_text()) == "".join(lines[max(0, len(lines) - count) :])
    store.append("attempt-1001.log", b"more")
    assert "".join(reader.new_text()) == "more"


def test_the_tail_reads_only_the_end_and_the_whole_log_comes_in_pieces(folder, cli, reads):
    folder.append_log(1, (text := "é \x1b line\n" * 100 + "10%\r20%\r\nend\n").encode())
    run, cli = raykiln.open_run(folder.store.root), cli.in_process()
    reads.clear()
    assert run.logs(tail=1) == "end\n" and sum(reads) < 20
    assert run.logs() == text and max(reads) <= 7
    assert cli.json("logs", folder.store) == {"id": run.id, "logs": text}
    for flags in ([], ["-f"]):
        assert cli("logs", folder.store, "--tail", 4, *flags).stdout == "é \ufffd line\n10%\n20%\nend\n"
    assert "--tail" in cli("logs", folder.store, "--tail", -1, code=2).stderr
    with pytest.raises(InputError, match="0 or more"):
        run.logs(tail=-1)


@pytest.mark.faults
def test_in_a_bucket_the_tail_and_a_follower_list_only_recent_parts(bucket, monkeypatch):
    store, lines = open_store(bucket), [f"{number}\n" for number in range(50)]
    writer = LogWriter(store)
    for number, line in enumerate(lines):
        writer.write(1 + number // 45, line.encode())
        writer.close()
    listed, files = [], S3Store.files

    def noting(*arguments, **options):
        listed.append(len(found := files(*arguments, **options)))
        return found

    monkeypatch.setattr(S3Store, "files", noting)
    assert "".join((reader := LogReader(store, tail=3)).new_text()) == read_tail(store, 9) == "".join(lines[-3:])
    writer.write(2, b"more\n")
    writer.close()
    assert "".join(reader.new_text()) == "more\n" and max(listed) <= 6
    for tail in (None, 30):
        assert "".join(LogReader(store, tail).new_text()) == "".join([*lines, "more\n"][-(tail or 0) :])


@pytest.mark.parametrize("length", [0, 100, 101, 196, 197, 5000])
def test_an_outline_keeps_the_ends_and_every_spike(length):
    rng = random.Random(length)
    spikes = {step: (-1) ** place * 50.0 for place, step in enumerate(range(33, length, 401))}
    points = [(step, spikes.get(step, rng.random())) for step in range(length)]
    kept = outline(iter(points), 100)
    assert kept == points if length <= 100 else len(kept) <= 100
    assert kept == sorted(set(kept)) and {*points[:1], *points[-1:], *spikes.items()} <= set(kept) <= set(points)


def test_a_kinds_own_chart_keeps_its_spike():
    drawing = draw(Chart("", {"line": [(x, 100 * (x == 4321)) for x in range(9000)]}))
    assert len(set(re.findall(r",(\d+)", drawing.lines[0].path))) == 2


def test_the_report_drops_a_spike_that_a_later_attempt_redid(folder):
    log(folder, 1, range(5000), lambda step: 50 if step == 100 else 1)
    log(folder, 2, range(90, 110), lambda step: 1)
    [chart] = History(folder).charts(Report(), "", "step")
    assert {high for *_, high in chart.series["loss"]} == {1}


def test_a_comparison_thins_its_curves_and_still_finds_the_exact_step(tmp_path, monkeypatch):
    monkeypatch.setattr("raykiln.api.comparison_curves._MOST_POINTS", 20)
    runs = []
    for lr, seed in ((1, 0), (3, 0), (3, 1)):
        job = {"kind": "llm.pretrain", "seed": seed, "data": {"files": "stdlib:os.py"}, "optimizer": {"lr": lr / 1e3}}
        runs.append(make_run(tmp_path, load_job(job).job, status="succeeded"))
        with runs[-1].journal(1) as writer:
            for step in range(1, 301):
                odd = {77: 9000, 78: math.nan}
                writer.log(step, {"val/loss": odd.get(step, 1000 - lr * step + 8 * seed)})
    comparison = raykiln.compare(*(run.store.root for run in runs))
    assert [row["steps_to_common_level"] for row in comparison.to_json()["rows"]] == [300, math.ceil(304 / 3)]
    for group in comparison.groups:
        assert len(curve := group.curves["val/loss"]) <= 20 and (77, 9000) in curve
