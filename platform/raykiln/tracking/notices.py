"""Tell a job's webhook that its run has ended or restarts. No receiver can hold the run up."""

import contextlib
import html
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.spec.secrets import mask
from raykiln.storage.outages import polling
from raykiln.tracking.contents import Withheld
from raykiln.tracking.links import run_page

logger = logging.getLogger(__name__)

RESTARTED = "restarted"
WAIT_SECONDS = 5.0
"""How long a process that is about to end waits for its notices."""
_SOCKET_SECONDS = 20.0
_LONGEST_REASON, _MOST_FIGURES = 500, 3
_MENTION = re.compile(r"@(?=(channel|here|everyone|all)\b)", re.IGNORECASE)


class Notice:
    """One message on its way. Its thread does not keep the process alive."""

    def __init__(self, event: str, deliver: Callable[[], str | None]) -> None:
        """`deliver` returns why it failed, if it did."""
        self._event, self._concluded = event, threading.Lock()
        self._thread = threading.Thread(target=lambda: self._conclude(deliver()), daemon=True)
        self._thread.start()

    def wait(self, seconds: float = WAIT_SECONDS) -> None:
        """After that time it counts as lost."""
        self._thread.join(max(0.0, seconds))
        self._conclude("the receiver did not answer in time")

    def _conclude(self, fault: str | None) -> None:
        if self._concluded.acquire(blocking=False) and fault:
            logger.warning("The notice that the run %s was not delivered: %s.", self._event, fault)


def send_notice(
    folder: RunFolder,
    record: Record,
    event: str,
    *,
    job: Mapping[str, Any] | None = None,
    env: Mapping[str, str] = os.environ,
) -> Notice:
    """Returns at once, and never raises. It sends nothing for a child run, or for a job without `notify`.

    `event` is RESTARTED or the record's status. `job` has the run's settings, if the caller has read them already.
    `env` has the job's variables, in a process that is not the job's own.
    """
    variables = dict(env)

    def deliver() -> str | None:
        try:
            values = job or folder.job_document().values
        except (InputError, OSError):
            return "the run's job cannot be read"
        if record.parent or not (name := values.get("notify")):
            return None
        if not (address := variables.get(name, "").strip()):
            return f"{name} is not set where the run is"
        withheld = Withheld(values)
        return _post(address, _message(folder, record, event, lambda text: withheld.from_log(mask(text, [address]))))

    return Notice(event, deliver)


def _post(address: str, message: Mapping[str, Any]) -> str | None:
    """The library's errors quote the address, and an answer may, so no text of either is passed on."""
    import requests

    try:
        with requests.post(address, json=message, timeout=_SOCKET_SECONDS, allow_redirects=False, stream=True) as reply:
            status = reply.status_code
    except Exception as error:
        return f"the receiver was not reached ({type(error).__name__})"
    advice = ", a redirect, which is not followed" * (300 <= status < 400)
    return None if status < 300 else f"the receiver answered {status}{advice}"


def _message(folder: RunFolder, record: Record, event: str, clean: Callable[[str], str]) -> dict[str, Any]:
    link = progress = None
    with polling(), contextlib.suppress(InputError, OSError):  # The run may have failed for lack of its storage.
        mirror, progress = folder.mirror_state(), folder.progress()
        link = run_page(record.submission.tracking_uri, mirror.experiment_id, mirror.run_id)
    name = clean(record.name)
    reason = clean(record.reason or "").removeprefix("restarting: ")[:_LONGEST_REASON] or None
    result = {
        key: value
        for key, value in (record.result or {}).items()
        if type(value) in (int, float) and math.isfinite(value)
    }
    figures = ", ".join(f"{key} {value:.5g}" for key, value in list(result.items())[:_MOST_FIGURES])
    headline = ": ".join(filter(None, [f"Run {name} ({record.id}) {event}", reason or figures]))
    return {
        "text": "\n".join(filter(None, [_as_plain_text(headline), link and html.escape(link, quote=False)])),
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
        "event": event,
        "id": record.id,
        "name": name,
        "kind": record.kind,
        "owner": record.user,
        "status": record.status,
        "reason": reason,
        "attempt": record.attempts[-1].number,
        "step": progress.step if progress else 0,
        "result": result,
        "mlflow_url": link,
    }


def _as_plain_text(text: str) -> str:
    """One line. Slack reads <...> as a mention or a link even with its markup off, and others read a bare @channel."""
    return _MENTION.sub("@\N{ZERO WIDTH SPACE}", html.escape(" ".join(text.split()), quote=False))
