"""Whose keys a job's process signs with. The node's role comes from a mock of a container's endpoint."""

import json
import os
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import boto3
import botocore.handlers
import pytest
from botocore.credentials import Credentials, InstanceMetadataProvider
from botocore.exceptions import ClientError

from raykiln.errors import StorageError
from raykiln.storage import aws_credentials
from raykiln.storage.store import open_store
from support.s3_proxy import Refuse, serving

KEY_ID, SECRET, TOKEN = aws_credentials.KEYS
EXPIRED = {KEY_ID: "expired", SECRET: "secret", TOKEN: "token"}


class Role(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = {"AccessKeyId": self.server.keys[KEY_ID], "SecretAccessKey": self.server.keys[SECRET], "Token": None}
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(keys | {"Expiration": str(datetime.now(UTC) + timedelta(hours=1))}).encode())


@pytest.fixture
def good(s3_server):
    return {name: s3_server[name] for name in (KEY_ID, SECRET)}


@pytest.fixture
def role():
    """Gives the variables of a node whose role has these keys."""
    with serving(HTTPServer(("127.0.0.1", 0), Role)) as server:

        def variables(keys):
            server.keys = keys
            return {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{server.server_port}/"}

        yield variables


@pytest.fixture
def start_job(proxy, bucket, monkeypatch):
    """Makes this process one of a job's. It writes as Raykiln and as MLflow would, and gives the ids that signed."""
    base = {name: value for name, value in os.environ.items() if name not in aws_credentials.KEYS}
    proxy.fault = lambda request: Refuse(400, "ExpiredToken") if request.key_id == "expired" else None
    handlers = list(botocore.handlers.BUILTIN_HANDLERS)
    monkeypatch.setattr(aws_credentials, "_chosen", False)

    def start(shell, node, embedded=False):
        monkeypatch.setattr(os, "environ", base | shell)
        monkeypatch.setattr(os, "environ", base | node | aws_credentials.for_nodes(embedded=embedded))
        for name in ("a", "b"):
            open_store(bucket).write(name, b"ours")
        boto3.Session().client("s3").put_object(Bucket="runs", Key=f"{bucket[10:]}/c", Body=b"another client's")
        return [request.key_id for request in proxy.requests]

    yield start
    botocore.handlers.BUILTIN_HANDLERS[:] = handlers


@pytest.mark.parametrize("source", ["role", "variables"])
def test_the_nodes_credentials_come_before_the_shells(start_job, role, good, source):
    assert start_job(EXPIRED, role(good) if source == "role" else good) == [good[KEY_ID]] * 3
    assert not aws_credentials.warnings()


@pytest.mark.parametrize(
    "node", [{}, {"AWS_WEB_IDENTITY_TOKEN_FILE": "/gone", "AWS_ROLE_ARN": "arn:aws:iam::1:role/a"}]
)
def test_the_shells_keys_serve_a_node_that_has_none_that_work(start_job, good, node):
    assert start_job(good, node) == [good[KEY_ID]] * 3


def test_the_shells_keys_serve_where_the_bucket_refuses_the_nodes(start_job, role, good):
    assert start_job(good, role({KEY_ID: "stranger", SECRET: "secret"})) == ["stranger", *[good[KEY_ID]] * 3]
    with pytest.raises(ClientError, match="InvalidAccessKeyId"):
        boto3.Session("given", "secret").client("s3").list_objects_v2(Bucket="runs")


@pytest.mark.parametrize("temporary", [True, False])
def test_the_machines_role_is_not_sought_for_another_servers_lasting_keys(start_job, good, monkeypatch, temporary):
    load = mock.Mock(return_value=Credentials(good[KEY_ID], good[SECRET], method="iam-role"))
    monkeypatch.setattr(InstanceMetadataProvider, "load", load)
    assert (start_job(EXPIRED if temporary else good, {}), load.called) == ([good[KEY_ID]] * 3, temporary)


def test_keys_that_have_expired_are_named_and_were_warned_of(start_job):
    with pytest.raises(StorageError, match=r"ExpiredToken.*give the nodes a role"):
        start_job(EXPIRED, {})
    assert "cannot save once they expire" in aws_credentials.warnings()[0]


def test_keys_that_a_node_inherited_give_way_to_its_role_once_they_expire(start_job, role, good):
    """As under Slurm, which hands the submitting shell's variables to the nodes."""
    inherited = EXPIRED | {"AWS_CREDENTIAL_EXPIRATION": "2020-01-01T00:00:00Z"}
    assert start_job(inherited, inherited | role(good)) == ["expired", *[good[KEY_ID]] * 3]


@pytest.mark.parametrize("shell", ["role", "profile and temporary keys", "profile and lasting keys"])
def test_on_the_embedded_cluster_only_keys_that_last_come_before_what_renews_itself(
    start_job, role, good, tmp_path, shell
):
    profile, keys = ({KEY_ID: "another", SECRET: "secret"}, good) if "lasting" in shell else (good, EXPIRED)
    (file := tmp_path / "credentials").write_text("[me]\n" + "".join(f"{k.lower()}={v}\n" for k, v in profile.items()))
    variables = (
        role(good) if shell == "role" else keys | {"AWS_PROFILE": "me", "AWS_SHARED_CREDENTIALS_FILE": str(file)}
    )
    assert start_job(variables, {}, embedded=True) == [good[KEY_ID]] * 3


def test_a_command_with_keys_past_their_time_says_so(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", "2020-01-01T00:00:00Z")
    with pytest.raises(StorageError, match=r"have expired\. Renew"):
        open_store(bucket).names()


def test_so_does_one_whose_keys_expire_while_it_follows_a_run(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(hours=1)).isoformat())
    open_store(bucket).names()
    monkeypatch.setattr("botocore.credentials.RefreshableCredentials._seconds_remaining", lambda self: -1)
    with pytest.raises(StorageError, match=r"have expired\. Renew"):
        open_store(bucket).names()
