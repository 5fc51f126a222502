"""Copy all that the driver prints, which includes what its workers print, into the run's log."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MANY_PROCESSES = re.compile(rb"WARNING: \d+ PYTHON worker processes have been started")
"""Ray tells every driver this for each job in a long queue, as each has a supervisor on the head."""
_LONGEST_LINE = 1 << 20


@contextlib.contextmanager
def captured_output(clean: Callable[[str], str], write: Callable[[bytes], None]) -> Iterator[None]:
    """Works on the file descriptors, so it catches native code and child processes too."""
    original = os.dup(1)
    read_end, write_end = os.pipe()
    last_line = os.urandom(16).hex().encode() + b"\n"

    def copy() -> None:
        with open(read_end, "rb", closefd=False) as pipe:
            # Child processes hold the pipe open, so its end is marked instead.
            while not (line := pipe.readline(_LONGEST_LINE)).endswith(last_line):
                if _MANY_PROCESSES.search(line):
                    continue
                data = clean(_COLOUR.sub("", line.decode(errors="replace"))).encode()
                # A full disk must not block the pipe, and with it the driver.
                with contextlib.suppress(OSError):
                    write(data)
                with contextlib.suppress(OSError):
                    os.write(original, data)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    for descriptor in (1, 2):
        os.dup2(write_end, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor in (1, 2):
            os.dup2(original, descriptor)
        os.write(write_end, last_line)
        copier.join(5)
