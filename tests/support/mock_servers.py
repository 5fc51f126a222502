"""Stand-ins on loopback for Ray's dashboard and the clouds' metadata servers."""

import contextlib
import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.command, self.path))
        answer = self.server.answer(self)
        with contextlib.suppress(OSError):
            if isinstance(answer, bytes):
                self.wfile.write(answer)
            elif answer:
                status, body = answer[0], (answer[1] if isinstance(answer[1], str) else json.dumps(answer[1])).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    do_GET = do_POST = do_PUT = _answer

    def log_message(self, *words):
        pass


@contextlib.contextmanager
def serving(answer):
    """`answer` takes the request, and returns a status and a body, or raw bytes, or None to hang up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.seen, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Metadata:
    """What both clouds answer, and only with the headers that they ask for."""

    def __init__(self):
        self.preempted, self.token = False, "first-token=="

    def __call__(self, request):
        match request.command, request.path:
            case "PUT", "/latest/api/token":
                return (200, self.token) if request.headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
            case "GET", "/latest/meta-data/spot/instance-action":
                if request.headers["X-aws-ec2-metadata-token"] != self.token:
                    return 401, ""
                moment = (datetime.now(UTC) + timedelta(minutes=2)).strftime("%Y-%m-%dT%H:%M:%SZ")
                return (200, {"action": "terminate", "time": moment}) if self.preempted else (404, "")
            case "GET", "/computeMetadata/v1/instance/preempted":
                return (
                    (200, str(self.preempted).upper()) if request.headers["Metadata-Flavor"] == "Google" else (403, "")
                )
        return 404, ""
