"""Data sets and tokenizers by hub id, through the real clients and a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from raykiln.kinds.llm.data.tokenizer import train_bpe
from support.text import make_prose

COMMIT = "0123456789" * 4
DOCUMENTS = [make_prose(5, seed) for seed in range(50)]
FILES = {
    "datasets/acme/prose": {"train.jsonl": "".join(json.dumps({"body": text}) + "\n" for text in DOCUMENTS).encode()},
    "acme/words": {"tokenizer.json": train_bpe(DOCUMENTS, 300).to_str().encode()},
}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        for repository, files in FILES.items():
            listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            if (
                path.startswith(f"/{repository}/resolve/")
                and (name := path.split("/resolve/")[1].split("/", 1)[1]) in files
            ):
                return self.reply(200, files[name])
            if path.startswith((f"/{repository}/resolve/", f"/api/{repository}/tree/{COMMIT}/")):
                return self.reply(404, b"", "EntryNotFound")
            if path.startswith((f"/api/{repository}/tree", f"/api/{repository}/paths-info")):
                return self.reply(200, json.dumps(listing).encode())
            if path.startswith(f"/api/{repository}"):
                siblings = [{"rfilename": name} for name in files]
                return self.reply(200, json.dumps({"id": "acme/prose", "sha": COMMIT, "siblings": siblings}).encode())
        return self.reply(404, b"", "RepoNotFound")

    do_GET = do_HEAD = do_POST = answer

    def reply(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # `datasets` asks a second host for a data set's viewer files, which no variable moves.
        (tmp_path / "sitecustomize.py").write_text(
            "import datasets.config\ndatasets.config.USE_PARQUET_EXPORT = False\n"
        )
        yield {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "PYTHONPATH": str(tmp_path)}
        server.shutdown()


def test_a_data_set_and_a_tokenizer_come_from_the_hub(cli, hub):
    data = {"dataset": "acme/prose", "text_field": "body", "tokenizer": "acme/words"}
    job = cli.job("hub", kind="llm.pretrain", data=data)
    from_hub = cli.json("check", job, "--deep", env=hub)["plan"]
    (cli.cwd / "same.jsonl").write_bytes(FILES["datasets/acme/prose"]["train.jsonl"])
    local = cli.json("check", job, "data.dataset=null", "data.files=same.jsonl", "--deep", env=hub)["plan"]
    assert from_hub == local
    assert from_hub["vocabulary"] == 300

    cli("check", job, "--deep", env=hub)
    assert len(list(cli.home.glob("cache/tokens/[!.]*"))) == 2
    assert (
        "data.dataset: acme/gone cannot be"
        in cli("check", job, "data.dataset=acme/gone", "--deep", code=2, env=hub).stderr
    )
    assert (
        "data.tokenizer: acme/gone" in cli("check", job, "data.tokenizer=acme/gone", "--deep", code=2, env=hub).stderr
    )
