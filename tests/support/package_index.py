"""A private package index, and a git server, on loopback."""

import base64
import contextlib
import functools
import http.server
import threading
import zipfile


def write_wheel(folder, name, source, version="1.0"):
    (folder / "simple" / name.replace("_", "-")).mkdir(parents=True, exist_ok=True)
    wheel = folder / "simple" / name.replace("_", "-") / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return wheel


@contextlib.contextmanager
def behind_login(folder, login, host="127.0.0.1"):
    """Serves the folder to those who send `login`, which is user:password. Yields the host and port."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *words):
            pass

    with http.server.ThreadingHTTPServer((host, 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"{host}:{server.server_port}"
        server.shutdown()
