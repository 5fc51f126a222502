"""Live progress: a bar on a terminal, and plain lines elsewhere."""

import math
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from raykiln.api import Run
from raykiln.cli.report import describe_trial, steps_done, trial_table
from raykiln.client.fingerprints import is_of_pipeline
from raykiln.driver.sweeps.trials import read_trials
from raykiln.runs.journal import Progress
from raykiln.terminal import note, printable, show, show_duration

if TYPE_CHECKING:
    from rich.live import Live

_LINE_SECONDS = 10.0


@dataclass
class _Shown:
    """What has been shown of one run."""

    label: str
    """In a pipeline, its name before each line."""
    phase: str | None = None
    line_at: float = -math.inf
    step_line: str | None = None


class ProgressView:
    def __init__(self, plain: bool = False) -> None:
        """`plain` gives lines on a terminal too. A bar would draw over a debugger's prompt and the job's own output."""
        self._plain = plain
        self.run: Run | None = None
        """The run being followed, once it exists."""
        self._live: Live | None = None
        self._said: set[str] = set()
        self._shown: dict[str, _Shown] = {}
        self._rows: dict[str, tuple[str, float | None]] = {}
        """The line and the share that is done of each run that is going."""
        self.several = False
        """Whether the runs are a pipeline's."""

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and not self._plain:
            from rich.console import Console
            from rich.live import Live

            self._live = Live(console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()
        elif self.run:
            self._announce(self.run)
            self._catch_up(self.run)

    def notify(self, message: str) -> None:
        if self._live:
            self._live.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            note(message)

    def watch(self, run: Run) -> None:
        self.run = run
        if run.id not in self._shown:
            self.several = is_of_pipeline(run.folder)
            self._shown[run.id] = _Shown(f"{run.name}: " * self.several)
            self._rows = self._rows if self.several else {}
        shown = self._shown[run.id]
        self._announce(run)
        if self.several and not run.record.active:
            self._close(run)
            return
        attempt, progress = run.record.attempts[-1], run.progress
        stepping = run.status == "running" and progress is not None and progress.attempt == attempt.number
        workers = "job" if run.record.submission.local else "workers"
        phase = run.reason or (None if stepping else f"starting the {'sweep' if run.record.sweep else workers}")
        if phase or progress is None:
            line, done = f"{(phase or '')[:1].upper()}{(phase or '')[1:]}...", None
        else:
            line = _step_line(run, progress)
            done = min(1.0, progress.step / progress.total_steps) if progress.total_steps else None

        if self._live:
            table = trial_table(run, self._live.console.height - 4) if run.record.sweep else ""
            self._rows[run.id] = (shown.label + line, done)
            self._draw(self._live, "" if self.several else table)
        elif phase != shown.phase or (phase is None and _is_due(shown, line)):
            if phase:
                self._catch_up(run)
            else:
                shown.step_line = line
            note(shown.label + line)
            shown.line_at = time.monotonic()
        shown.phase = phase

    def _close(self, run: Run) -> None:
        if self._live:
            self._rows.pop(run.id, None)
            self._draw(self._live, "")
        else:
            self._catch_up(run)
        self.notify(f"{run.name}: {run.status}{f': {run.reason}' if run.reason else '.'}")

    def _catch_up(self, run: Run) -> None:
        """A log shows how far an attempt got, also if all of its steps fell between two looks."""
        progress, shown = run.progress, self._shown[run.id]
        if progress and progress.step and progress.attempt == run.record.attempts[-1].number:
            if (line := _step_line(run, progress)) != shown.step_line:
                note(shown.label + line)
            shown.step_line = line

    def _announce(self, run: Run) -> None:
        attempt = run.record.attempts[-1]
        lines = [f"Run {run.id}: {run.name} ({run.kind})", *(f"warning: {each}" for each in run.record.warnings)]
        if attempt.placement:
            again = f"Attempt {attempt.number}, from step {attempt.from_step}, on" if attempt.number > 1 else "On"
            lines.append(f"{again} {attempt.placement}")
        if run.mlflow_url:
            lines.append(f"MLflow: {run.mlflow_url}")
        if run.mirror.error:
            lines.append(f"warning: MLflow is behind the run folder: {run.mirror.error}")
        if run.record.sweep and not self._live:
            lines += [describe_trial(trial) for trial in read_trials(run.folder) if trial.outcome]
        for line in (self._shown[run.id].label + each for each in lines):
            if line not in self._said:
                self._said.add(line)
                self.notify(line)

    def _draw(self, live: "Live", table: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        longest = max((len(line) for line, _ in self._rows.values()), default=0)
        width = max(6, min(30, live.console.width - longest - 2)) // 6 * 6
        for line, done in self._rows.values():
            row.add_row(
                ProgressBar(total=1, completed=done or 0, pulse=done is None, width=width), Text(printable(line))
            )
        live.update(Group(Text(printable(table), no_wrap=True), row) if table else row)


def _is_due(shown: _Shown, step_line: str) -> bool:
    return step_line != shown.step_line and time.monotonic() - shown.line_at >= _LINE_SECONDS


def _step_line(run: Run, progress: Progress) -> str:
    parts = [
        f"{'trials' if run.record.sweep else 'step'} {steps_done(run)}",
        *(_figure(*each) for each in progress.shown.items()),
    ]
    if progress.seconds_left is not None:
        parts.append(f"{show_duration(progress.seconds_left)} left")
    return "  ".join(parts)


def _figure(label: str, value: float) -> str:
    if label.endswith("/s"):
        return f"{show(float(value))} {label}"
    return f"{label} {value:.4f}" if abs(value) >= 0.01 else f"{label} {value:.2e}"
