"""Why a connection to a server failed, read from the errors of sockets, urllib3 and requests."""

import errno
import http.client
import socket
import ssl
from collections.abc import Iterator
from typing import Literal

Cause = Literal["proxy", "tls", "name", "refused", "no route", "silent", "not http", "hung up"]

GATEWAY_STATUSES = (502, 503, 504)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it, the first one last."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def cause_of(error: BaseException) -> Cause:
    import requests
    import urllib3

    errors = list(chain(error))

    def has(*types: type[BaseException]) -> bool:
        return any(isinstance(each, types) for each in errors)

    if has(requests.exceptions.ProxyError):
        return "proxy"
    if has(requests.exceptions.SSLError, ssl.SSLError):
        return "tls"
    if has(socket.gaierror):
        return "name"
    if has(ConnectionRefusedError):
        return "refused"
    unrouted = any(getattr(each, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH) for each in errors)
    if unrouted or has(urllib3.exceptions.ConnectTimeoutError):
        return "no route"
    if has(TimeoutError, requests.Timeout):
        return "silent"
    return "not http" if has(http.client.BadStatusLine) and not has(ConnectionError) else "hung up"
