"""Run it on a test's host. It prints how each TCP listener of Ray there answers a caller who has no token."""

import http.client
import json

import grpc
import psutil

_CALLS = (
    "NodeInfoGcsService/GetAllNodeInfo",
    "NodeManagerService/GetSystemConfig",
    "ObjectManagerService/Pull",
    "CoreWorkerService/NumPendingTasks",
    "ReporterService/HealthCheck",
)


def answer(host, port):
    with grpc.insecure_channel(f"{host}:{port}") as channel:
        for call in _CALLS:
            try:
                channel.unary_unary(f"/ray.rpc.{call}")(b"", timeout=30)
                return f"served {call}"
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    return "refused"
                if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                    break
    try:
        link = http.client.HTTPConnection(host, port, timeout=30)
        link.request("GET", "/api/jobs/")
        status = link.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return f"unknown: {error!r}"
    return "refused" if status in (401, 403) else f"served {status}"


def rays_listeners():
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.pid:
            process = psutil.Process(each.pid)
            if any("raykiln.services.ray_start" in parent.cmdline() for parent in process.parents()):
                host = each.laddr.ip.removeprefix("::ffff:")
                said = answer("127.0.0.1" if host in ("0.0.0.0", "::") else host, each.laddr.port)
                if process.is_running():  # An idle worker may end at any time.
                    yield {"process": " ".join(process.cmdline()[:3])[-80:], "address": each.laddr, "answer": said}


if __name__ == "__main__":
    print(json.dumps(list(rays_listeners())))
