"""A proxy on loopback in front of an S3 server, which drops, cuts and refuses requests when told to."""

import contextlib
import http.client
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

DROP = "hang up before the server gets the request"
LOSE_ANSWER = "hang up after the server has acted"


@dataclass(frozen=True)
class Cut:
    after_bytes: int


@dataclass(frozen=True)
class Refuse:
    status: int
    code: str


SLOW_DOWN = Refuse(503, "SlowDown")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage

    @property
    def key_id(self):
        return re.search(r"Credential=([^/]*)", self.headers["Authorization"])[1]


class Proxy(ThreadingHTTPServer):
    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(endpoint).netloc, f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None

    def fail(self, *faults, when=lambda request: True):
        """The next requests that `when` picks meet these faults, one each."""
        left = iter(faults)
        self.fault = lambda request: next(left, None) if when(request) else None

    def handle_error(self, request, client_address):
        """Clients hang up too."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, unquote(self.path), self.headers))
        fault = self.server.fault(request)
        self.close_connection = fault is not None
        if fault == DROP:
            return
        if isinstance(fault, Refuse):
            text = f"<Error><Code>{fault.code}</Code><Message>Not now.</Message></Error>".encode()
            headers = [("Content-Length", len(text)), ("Connection", "close")]
            self.answer(fault.status, headers, text * (self.command != "HEAD"))
            return
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as server:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            server.request(self.command, self.path, body, headers)
            answer = server.getresponse()
            data = answer.read()
        if fault != LOSE_ANSWER:
            headers = [each for each in answer.getheaders() if each[0] not in ("Transfer-Encoding", "Content-Length")]
            length = ("Content-Length", answer.getheader("Content-Length", len(data)))
            self.answer(answer.status, [*headers, length], data[: fault.after_bytes] if fault else data)

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
