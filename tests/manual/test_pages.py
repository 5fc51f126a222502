"""What can be told of the manual without running its jobs."""

import re

import pytest
import typer

import job_keys
import raykiln
from raykiln.cli.app import build_app
from raykiln.spec.validation import setting_keys
from support.manual import NOT_RUN, README, ROOT, TUTORIAL, Reader, arguments_of, commands_on

PAGES = pytest.mark.parametrize("page", [README, TUTORIAL], ids=lambda page: page.name)


def test_the_reference_of_job_keys_is_up_to_date():
    assert job_keys.PAGE.read_text() == job_keys.page(), "run `make job-keys`"


@pytest.mark.parametrize("kind", job_keys.built_in_kinds(), ids=lambda kind: kind.name)
def test_every_key_has_a_row_with_a_description(kind):
    rows, keys = list(job_keys.rows_of(kind.job)), list(setting_keys(kind.job))
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert leaves <= {row.key.replace(".NAME.", ".") for row in rows}
    assert [row.key for row in rows if not row.meaning] == [], "give these fields a docstring"


@PAGES
def test_the_command_line_takes_every_command_that_is_shown(page):
    program = typer.main.get_command(build_app())
    shown = [each for each in commands_on(page) if each.startswith("raykiln ")]
    assert len(shown) > 5
    for text in shown:
        command, words = program, arguments_of(text)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(text, words)  # Raises for an unknown option, a bad value or a missing argument.


@PAGES
def test_every_job_file_that_is_shown_is_valid(page, tmp_path):
    folder = Reader(page, tmp_path).folder
    for name in ("train.npz", "test.npz"):
        (folder / name).touch()
    assert [raykiln.check(path).warnings for path in folder.glob("*.yaml")] == [(), ()]


def test_each_reason_not_to_run_a_command_is_still_needed():
    shown = commands_on(README) + commands_on(TUTORIAL)
    assert [beginning for beginning in NOT_RUN if not any(each.startswith(beginning) for each in shown)] == []


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (README, *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
