"""A real S3 server on loopback."""

import contextlib
import os
import secrets
import shutil
import sys
from pathlib import Path

import boto3
import pytest

from raykiln.cluster.jobs_client import answers
from raykiln.services.processes import Service, end_services, free_ports
from support.cli import eventually


@contextlib.contextmanager
def minio(folder):
    """The variables that lead to it. It has the bucket `runs`."""
    program = shutil.which("minio", path=f"{Path(sys.prefix, 'tools/bin')}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        pytest.skip("needs MinIO: put `minio` on the PATH, or install micromamba and run `make test` again")
    address, key, secret = f"127.0.0.1:{free_ports({'s3': 0})['s3']}", secrets.token_hex(8), secrets.token_hex(16)
    env = {"HOME": str(folder), "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "on"}
    server = Service.spawn([program, "server", "--address", address, "data"], env, folder, folder / "log", str(folder))
    try:
        eventually(lambda: answers(f"http://{address}/minio/health/cluster"), seconds=60)
        login = {"aws_access_key_id": key, "aws_secret_access_key": secret}
        boto3.client("s3", "us-east-1", endpoint_url=f"http://{address}", **login).create_bucket(Bucket="runs")
        yield {"AWS_ENDPOINT_URL": f"http://{address}", **{name.upper(): value for name, value in login.items()}}
    finally:
        end_services([server])
