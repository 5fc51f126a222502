"""The driver's thread that exports a run's gauges and samples the load of its nodes. The run never waits for it."""

import contextlib
import logging
import threading
import time
from collections import Counter

import ray
from ray._private.services import get_webui_url_from_internal_kv
from ray.util.metrics import Gauge

from raykiln.cluster.jobs_client import JobsClient, users_token
from raykiln.cluster.nodes import nodes_of_own_actors
from raykiln.driver.record_writer import RecordWriter
from raykiln.runs.journal import Journal
from raykiln.storage.outages import waiting_up_to
from raykiln.tracking.gauges import GAUGES, LABELS, Readings, labels_of, system_metrics

logger = logging.getLogger("raykiln.driver")

_SECONDS = 5.0
_SAMPLE_SECONDS = 10.0
_REMOTE_SAMPLES = 6
"""A bucket charges for each write, so it gets this many at a time."""


class Monitor:
    def __init__(self, writer: RecordWriter, priority: int, objective: str) -> None:
        self._writer, record = writer, writer.record
        self._readings = Readings(writer.folder, record, priority, objective)
        self._labels = labels_of(record)
        self._gauges = {name: Gauge(f"raykiln_{name}", text, LABELS) for name, text in GAUGES.items()}
        self._journal: Journal | None = None
        self._sampled = -1
        self._written: int | None = None
        threading.Thread(target=self._keep_going, daemon=True).start()

    def _keep_going(self) -> None:
        while True:
            for work in (self._export, self._sample):
                try:
                    with waiting_up_to(0):
                        work()
                except Exception:
                    logger.debug("A reading failed.", exc_info=True)
            time.sleep(_SECONDS)

    def _export(self) -> None:
        record = self._writer.record
        for name, value in self._readings.read(record, time.time()).items():
            self._gauges[name].set(value, self._labels)

    def _sample(self) -> None:
        record, folder = self._writer.record, self._writer.folder
        step = int((time.time() - record.created_at) / _SAMPLE_SECONDS)
        if step == self._sampled or record.status != "running" or not record.attempts[-1].placement:
            return
        used = nodes_of_own_actors() or {ray.get_runtime_context().get_node_id()}
        summary = JobsClient(f"http://{get_webui_url_from_internal_kv()}", users_token()).usage()
        nodes = [each for each in summary if each["raylet"]["nodeId"] in used and "hostname" in each]
        names = Counter(each["hostname"] for each in nodes)
        metrics: dict[str, float] = {}
        for node in nodes:
            twin = f"-{node['raylet']['nodeId'][:4]}" * (names[node["hostname"]] > 1)
            metrics |= system_metrics(node, node["hostname"] + twin)
        if metrics:
            self._journal = self._journal or Journal(folder.system, folder.system, folder.system, self._writer.number)
            self._journal.log(step, metrics)
            self._sampled = step
            if not folder.store.remote or self._written is None or step - self._written >= _REMOTE_SAMPLES:
                with contextlib.suppress(OSError):
                    self._journal.flush()
                    self._written = step
