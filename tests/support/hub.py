"""A small Hugging Face hub on loopback, with commits, and a driver's preflight to run against it."""

import hashlib
import json
import os
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from raykiln.checks.job import load_document
from raykiln.checks.resuming import data_changes
from raykiln.driver.attempt_loop import AttemptLoop
from raykiln.driver.local import LocalDriver
from raykiln.driver.record_writer import RecordWriter
from raykiln.plugins.models import model_files
from raykiln.storage.hub import HubRepo

_FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(
    r"/api/(?:models/)?(?P<repo>.+?)(?:/(?P<verb>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.paths = f"http://127.0.0.1:{self.server_port}", []
        self.revisions, self.fault = {}, lambda path: None

    def push(self, repo, files, tag="main"):
        """The new commit."""
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys(("main", tag, commit), (commit, files)))
        return commit


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(path := urlsplit(self.path).path)
        if fault := self.server.fault(path):
            return None if fault == "drop" else self.reply(fault)
        asked = (_API.fullmatch(path) or _FILE.fullmatch(path)).groupdict()
        if (revisions := self.server.revisions.get(asked["repo"])) is None:
            return self.reply(404, error="RepoNotFound")
        if (revision := unquote(asked["revision"] or "main")) not in revisions:
            return self.reply(404, error="RevisionNotFound")
        commit, files = revisions[revision]
        if asked["path"] and asked["repo"].endswith("gated"):  # As on the hub, its page is open and its files are not.
            return self.reply(401, error="GatedRepo")
        if asked["path"]:
            found = "verb" not in asked and asked["path"] in files
            return (
                self.reply(200, files[asked["path"]], commit)
                if found
                else self.reply(404, b"", commit, "EntryNotFound")
            )
        listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        about = {"id": asked["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(listing if asked["verb"] in ("tree", "paths-info") else about).encode())

    do_GET = do_HEAD = do_POST = answer

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response_only(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": commit}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def point_the_clients(variables):
    """In a new process, as they read these when they are imported."""
    os.environ.update(variables)
    import datasets.config
    import huggingface_hub.utils._http

    # `datasets` asks a second host for a data set's viewer files, which no variable moves.
    datasets.config.USE_PARQUET_EXPORT = False
    huggingface_hub.utils._http.time = mock.Mock(wraps=huggingface_hub.utils._http.time, sleep=lambda seconds: None)


def prepare(folder):
    """What the run's driver does before it asks for workers."""
    loaded = load_document(folder.job_document())
    folder.leases.claim(1)
    writer = RecordWriter(folder, give_up=sys.exit)
    try:
        return AttemptLoop(loaded.kind, loaded.job, writer, LocalDriver(print, print))._prepare()
    finally:
        writer.release()


def changes_of_data(folder):
    return data_changes(folder, load_document(folder.job_document()).kind, folder.store.parent)


def commit_of(text, seconds=10):
    with mock.patch("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", seconds):
        return str(HubRepo.at(text, "model"))


def files_of(reference):
    with model_files(reference) as folder:
        return {name: folder.read(name) for name in folder.files()}
