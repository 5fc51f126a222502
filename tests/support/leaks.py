"""Look for a marked secret, also where it is encoded or packed."""

import base64
import contextlib
import glob
import threading
import zipfile
from pathlib import Path


def holds(content, mark):
    # In base64 a text has one form for each of the three places where it can start.
    encoded = [base64.b64encode(b"\0" * shift + mark.encode())[4:-4] for shift in range(3)]
    return any(form in content for form in (mark.encode(), *encoded))


def files_that_hold(mark, *folders):
    found = []
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        with contextlib.suppress(FileNotFoundError):
            contents = [path.read_bytes()]
            if path.suffix in (".zip", ".whl"):
                with zipfile.ZipFile(path) as archive:
                    contents += map(archive.read, archive.namelist())
            found += [path] * any(holds(content, mark) for content in contents)
    return found


@contextlib.contextmanager
def command_lines():
    """Fills a set with those of this machine's processes, as `ps` would show them."""
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.04):
            for path in glob.glob("/proc/[0-9]*/cmdline"):
                with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                    seen.add(file.read())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
