"""A webhook on loopback."""

import contextlib
import http.server
import json
import threading
from types import SimpleNamespace

import raykiln

PATH = "/a-private-path-of-the-hook"


@contextlib.contextmanager
def receiving(monkeypatch):
    """Its address is in the variable HOOK."""
    state = SimpleNamespace(messages=[], statuses=[], answer=200, over=threading.Event())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            state.statuses.append([each.record.ended_at is not None for each in raykiln.list_runs()])
            state.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if state.answer == "silence":
                state.over.wait()
            elif state.answer == "trickle":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nPadding: ")
                while not state.over.wait(0.01):
                    self.wfile.write(b"x")
            else:
                self.send_response(state.answer, self.path)
                self.send_header("Location", f"{state.address}/elsewhere")
                self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.address = f"http://127.0.0.1:{server.server_port}{PATH}"
        monkeypatch.setenv("HOOK", state.address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield state
        finally:
            state.over.set()
            server.shutdown()
