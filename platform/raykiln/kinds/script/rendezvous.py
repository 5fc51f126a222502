"""The store at MASTER_ADDR and MASTER_PORT, which `torchrun`'s agent hosts too.

Left to rank 0, it would listen on every interface. It is a process of its own, which ends when its input closes.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys


class Rendezvous:
    def __init__(self, host: str, workers: int) -> None:
        with _listener(host) as listener:
            self.port: int = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, host, str(listener.fileno()), str(workers)],
                env=os.environ | {"RES_OPTIONS": "attempts:0"},  # It would ask the name server who each client is.
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _listener(host: str) -> socket.socket:
    """PyTorch's clients try a name's IPv6 address first."""
    *preferred, last = sorted(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM), reverse=True)
    for family, *_, address in preferred:
        with contextlib.suppress(OSError):
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    return socket.create_server(last[-1], family=last[0], backlog=socket.SOMAXCONN)


def _serve(host: str, descriptor: str, workers: str) -> None:
    listener = socket.socket(fileno=int(descriptor))
    # A lone script seldom calls, and is spared the import.
    if int(workers) == 1 and sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        return
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    port = listener.getsockname()[1]
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    sys.stdin.read()
    del store


if __name__ == "__main__":
    _serve(*sys.argv[1:])
