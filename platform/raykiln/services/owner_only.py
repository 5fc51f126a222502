"""The embedded MLflow's HTTP protocol, which serves only the account that started it.

It reads files and stores code with its owner's rights. The kernel knows who is at the other end of a loopback
connection, so a browser, an SSH tunnel and MLflow's client need no login. The check is made on the socket, as
uvicorn lets a header on loopback overrule a request's address.
"""

import contextlib
import ipaddress
import os
import struct
from pathlib import Path
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

Address = tuple[str, int]

_WORDS = b"This MLflow belongs to another account. Start your own with `raykiln ui`.\n"
_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s"
_READINGS = 3
"""The kernel's table can skip a row when other connections close while it is being read."""


class OwnerOnly(H11Protocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        # Root can read the files anyway, and is who relays a browser's requests into WSL.
        self._admitted = peer is not None and account_at(peer, own) in (os.geteuid(), 0)

    def data_received(self, data: bytes) -> None:
        if self._admitted:
            super().data_received(data)
        elif not self.transport.is_closing():
            self.transport.write(_REFUSAL % (len(_WORDS), _WORDS))
            self.transport.close()


def account_at(local: Address, remote: Address) -> int | None:
    """The user id of this machine's socket that is bound to `local` and connected to `remote`."""
    for _ in range(_READINGS):
        # An IPv6 socket, as Java makes them, may connect to an IPv4 address.
        for table, prefix in (("tcp", ""), ("tcp6", "::ffff:")):
            ends = f" {_as_listed(prefix, local)} {_as_listed(prefix, remote)} "
            with contextlib.suppress(FileNotFoundError), Path("/proc/net", table).open() as rows:
                for fields in (row.split() for row in rows if ends in row):
                    # A socket that its program has closed has no inode, and is listed as root's.
                    if fields[9] != "0":
                        return int(fields[7])
    return None


def _as_listed(prefix: str, address: Address) -> str:
    words = struct.iter_unpack("=I", ipaddress.ip_address(prefix + address[0]).packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"
