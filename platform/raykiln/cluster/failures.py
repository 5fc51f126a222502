"""The ways in which a call to a cluster fails, each with its own type and advice. A slow answer is `waiting.Slow`."""

import http.client
import os

from raykiln.cluster.waiting import Slow
from raykiln.connections import Cause, chain
from raykiln.errors import InputError, RaykilnError, ServiceError
from raykiln.terminal import CLUSTER_VARIABLE
from raykiln.tracking.links import without_passwords


class Unreachable(InputError):
    """Nothing is there, at the cluster's address."""


class NameNotFound(Unreachable):
    """No name server knows its host."""


class Refused(Unreachable):
    """Its machine is up, and nothing listens on the port."""


class NoRoute(Unreachable):
    """Its machine is off, or the network or a firewall drops the packets."""


class HungUp(Unreachable):
    """The connection closed with no answer, as that of a tunnel to nothing does."""


class TlsFailed(InputError):
    """Its certificate is not trusted, or it does not speak TLS."""


class ProxyFailed(InputError):
    """The proxy that the environment names is not there, or refused."""


class GatewayFailed(ServiceError):
    """A gateway in front of the cluster answered in its place."""


class GatewayTimedOut(GatewayFailed):
    """The head behind it may only be slow."""


class NoAgent(Slow):
    """The dashboard answers, and the process that starts jobs is not up yet."""


class NotRay(InputError):
    """Something else answers there."""


class NotHttp(NotRay):
    """It may be Ray's GCS, as it speaks gRPC."""


class TokenRefused(InputError):
    """It wants a token, or another one."""


def connection_failure(cause: Cause, error: BaseException, shown: str) -> RaykilnError:
    """For any cause but silence. `shown` is the address, without its password."""
    first = list(chain(error))[-1]
    detail = without_passwords(" ".join(str(first).split()))[:200]
    nothing = f"No Ray dashboard answers at {shown}"
    match cause:
        case "name":
            return NameNotFound(f"{nothing}: its host name was not found. Check your VPN and DNS, or {_correcting()}.")
        case "refused":
            advice = f"Check that Ray and any tunnel to it are up, or {_correcting()}."
            return Refused(f"{nothing}: the connection was refused. {advice}")
        case "no route":
            advice = f"Check that it is on, and that your VPN and its firewall let you through, or {_correcting()}."
            return NoRoute(f"{nothing}: its machine cannot be reached. {advice}")
        case "tls":
            advice = "Set REQUESTS_CA_BUNDLE to its authority's certificate, or write http:// if it has no TLS."
            return TlsFailed(f"TLS failed with {shown}: {detail}. {advice}")
        case "proxy":
            advice = "Correct HTTP_PROXY or HTTPS_PROXY, or add the cluster's host to NO_PROXY."
            return ProxyFailed(f"The proxy on the way to {shown} failed: {detail}. {advice}")
        case "not http":
            greetings = [each.args[0] for each in chain(error) if isinstance(each, http.client.BadStatusLine)]
            # A frame of HTTP/2 starts with its length, in three bytes.
            return not_ray(shown, NotHttp if greetings[0].startswith("\0") else NotRay)
    advice = "If that is a tunnel or a published port, check that Ray is up behind it. If it takes TLS, write https://."
    return HungUp(f"{shown} took the connection, and closed it with no answer. {advice}")


def gateway_failure(status: int, shown: str) -> GatewayFailed:
    if status == 504:
        advice = "Look at the head's load, or raise the gateway's time-out."
        return GatewayTimedOut(f"A gateway before {shown} got no answer from Ray in time (504). {advice}")
    advice = "Check that the head is up, and the ingress or load balancer before it. If it is your proxy, set NO_PROXY."
    return GatewayFailed(f"A gateway before {shown} does not reach Ray ({status}). {advice}")


def not_ray(shown: str, kind: type[NotRay] = NotRay) -> NotRay:
    return kind(f"{shown} is not a Ray dashboard. Check the port; the usual one is 8265.")


def token_refused(shown: str, *, sent: bool) -> TokenRefused:
    advice = "Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's."
    if name := os.environ.get(CLUSTER_VARIABLE):
        advice = f"Put the cluster's in a file, and run `raykiln cluster add {name} --token-file FILE`."
    return TokenRefused(f"Ray at {shown} {'refused the token' if sent else 'needs a token'}. {advice}")


def _correcting() -> str:
    if name := os.environ.get(CLUSTER_VARIABLE):
        return f"correct the address with `raykiln cluster add {name} --address URL`"
    return "correct --address or RAY_ADDRESS (the usual port is 8265). Leave both out to use the embedded cluster"
