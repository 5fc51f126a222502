"""A proxy on loopback in front of a real MLflow server. It notes each request, and refuses or holds some."""

import contextlib
import datetime
import ipaddress
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def is_upload(self):
        return self.method == "PUT"


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        self.server.seen.append(request)
        if status := self.server.refuse(request):
            body = b"The proxy refuses this."
        elif self.server.has_workspaces and self.path.endswith("server-info"):
            status, body = 200, b'{"workspaces_enabled": true}'
        else:
            headers = {"content-type": headers.get("content-type")}
            answer = requests.request(self.command, self.server.target + self.path, data=request.body, headers=headers)
            status, body = answer.status_code, answer.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def log_message(self, *words):
        pass


@contextlib.contextmanager
def mlflow_proxy(target, certificate=None):
    """Set its `refuse(request)` to give a status. With `certificate` it speaks TLS, and asks clients for that one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.target, proxy.seen, proxy.refuse, proxy.has_workspaces = target, [], lambda request: None, False
        proxy.uri = f"http{'s' * bool(certificate)}://127.0.0.1:{proxy.server_port}"
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
            context.load_cert_chain(certificate)
            context.verify_mode = ssl.CERT_REQUIRED
            proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def write_certificate(path):
    """A key, and a certificate for loopback that it has signed itself."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate, pem = builder.add_extension(address, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))
    return path


def artifacts_of(uri, run_id, folder=None):
    """Each file's content by its path."""
    listing = requests.get(f"{uri}/api/2.0/mlflow/artifacts/list", {"run_id": run_id, "path": folder}).json()
    found = {}
    for each in listing.get("files", ()):
        if each.get("is_dir"):
            found |= artifacts_of(uri, run_id, each["path"])
        else:
            found[each["path"]] = requests.get(f"{uri}/get-artifact", {"run_id": run_id, "path": each["path"]}).content
    return found
