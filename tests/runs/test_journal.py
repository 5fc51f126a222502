import threading

import pytest

from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import JournalReader, Progress, read_metrics
from raykiln.storage.store import Store
from support.cli import eventually


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Store(tmp_path / "run"))


def test_the_latest_attempt_wins_a_redone_step(folder):
    for attempt, steps in ((1, range(1, 5)), (2, range(3, 6))):
        with folder.journal(attempt) as journal:
            for step in steps:
                journal.log(step, {"loss": attempt})
    assert read_metrics(folder.metrics) == {"loss": [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]}


def test_an_attempt_may_open_its_journal_again(folder):
    for step in (1, 2):
        with folder.journal(1) as journal:
            journal.log(step, {"loss": 0})
    assert read_metrics(folder.metrics) == {"loss": [(1, 0), (2, 0)]}


def test_a_reader_gets_each_entry_once_while_segments_merge(folder):
    def write():
        with folder.journal(1) as journal:
            for step in range(600):
                journal.log(step, {"loss": step})
                journal.flush()

    writer, reader, steps = threading.Thread(target=write), JournalReader(folder.metrics), []
    writer.start()
    while writer.is_alive():
        steps += (entry.step for entry in reader.new_entries())
    steps += (entry.step for entry in reader.new_entries())
    assert steps == list(range(600))
    assert len(folder.metrics.names()) < 20


def test_points_and_progress_are_written_without_a_flush(folder):
    with folder.journal(4) as journal:
        journal.log(1, {"loss": 2})
        journal.set_progress(Progress(1, 9))
        assert eventually(folder.progress, 20) == Progress(1, 9, attempt=4)
        assert read_metrics(folder.metrics) == {"loss": [(1, 2)]}


def test_a_failed_write_loses_no_point(folder):
    folder.store.write("metrics", b"a file where the folder should be")
    with folder.journal(1) as journal:
        journal.log(1, {"loss": 2})
        with pytest.raises(OSError):
            journal.flush()
        folder.store.remove("metrics")
    assert read_metrics(folder.metrics) == {"loss": [(1, 2)]}
