import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.spec.secrets import is_secret, shareable

JOB = {"kind": "robust-rl", "env": {"name": "inventory"}}
MARK = "hunter2hunter2hunter2"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, MARK) for name in ("PGPASSWORD", "SECRET_KEY", "HF_TOKEN", "WANDB_API_KEY", "MYSQL_PWD", "db_pass")),
        *((name, MARK) for name in ("AWS_ACCESS_KEY_ID", "AZURE_STORAGE_ACCOUNT_KEY", "GITHUB_PAT", "CLIENT_SECRET")),
        *((name, MARK) for name in ("AZURE_STORAGE_KEY", "OPENAI_KEY", "TOKEN", "API_TOKEN_2", "PASSWORD_PROD")),
        ("AWS_SECRET_ACCESS_KEY", f"/{MARK}/K7MDENG/bPxRfiCYz"),
        ("PGPASSWORD", "1234"),
        *(
            (name, "S3cr3t!")
            for name in ("DB_PASSWORD_PROD", "DB_PW", "PGPASS", "SSHPASS", "DB_CREDS", "AUTHORIZATION")
        ),
        ("SENDGRID_KEY", f"SG.{MARK}.x"),
        ("ALERTS", f"https://hooks.slack.com/services/T0/B0/{MARK}"),
        ("https_proxy", f"me:{MARK}@proxy:3128"),
        ("DB", f"postgresql://me:a/{MARK}@db/x"),
        ("CONFIG", f'{{"user": "me", "password": "{MARK}"}}'),
        ("HEADERS", f"Authorization=Basic {MARK}"),
        ("SESSION", f"eyJ{MARK}.{MARK}.abc"),
        *(("ARGS", f"-v {option}{MARK}") for option in ("--password ", "--hf-token=", "client_secret=")),
        ("PIP_INDEX_URL", f"https://{MARK}@pypi.example/simple"),
        ("DATABASE_URL", f"postgresql://me:{MARK}@db/x"),
        ("REDIS", f"redis://:{MARK}@cache"),
        ("DSN", f"host=db user=me password={MARK}"),
        ("ODBC", f"Server=db;Uid=me;Pwd={MARK};"),
        ("JAVA_OPTS", f"-Xmx1g -Dhttp.proxyPassword={MARK}"),
        ("DATA", f"https://bucket.example/x?X-Amz-Signature={MARK}"),
        ("HUB", "hf_" + MARK * 3),
        ("SIGNER", f"-----BEGIN RSA PRIVATE KEY-----\n{MARK}"),
    ],
)
def test_a_secret_in_a_variable_is_refused_with_the_lines_to_write(name, value):
    with pytest.raises(InputError) as caught:
        load_job(JOB, {"env.vars": {"PLAIN": "x", name: value}, "env.secrets": ["OLD"]})
    (problem,) = caught.value.problems
    assert problem.key == f"env.vars.{name}"
    assert f"export {name}=" in problem.message and f"secrets: [OLD, {name}]" in problem.message
    assert MARK not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("MAX_TOKENS", "100000"),
        ("EOS_TOKEN", "</s>"),
        ("HF_TOKEN_PATH", "/mnt/token"),
        ("PASSWORD_FILE", "/run/secrets/db"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/keys/service.json"),
        *(("GOOGLE_APPLICATION_CREDENTIALS", path) for path in ("/secrets/gcp-key", "./sa", "key.json", "$HOME/adc")),
        ("SSH_PRIVATE_KEY", "~/.ssh/id_rsa"),
        ("SORT_KEY", "name"),
        ("S3_KEY_PREFIX", "datasets/imagenet1k/"),
        ("METRIC_KEY", "eval/top1_accuracy"),
        ("MAX_TOKEN", "2048"),
        ("TOKEN_BUDGET", "300_000_000_000"),
        ("EOT_TOKEN", "<|eot_id|>"),
        ("MLFLOW_TRACKING_AUTH", "kubernetes"),
        ("IMAGE_PULL_SECRET", "regcred"),
        ("IMAGE", "python:3.11@sha256:0123456789abcdef"),
        ("REMOTE", "git+https://alice@bitbucket.org/team/x.git"),
        ("REMOTE", "git+https://example.org:8443/team/x.git@v1"),
        ("PROMPT", "The secret: each token counts, at a loss per token=2.31"),
        ("RAY_AUTH_MODE", "token"),
        ("REMOTE", "git+ssh://git@example.org/team/x.git@v1"),
        ("DATABASE_URL", "postgresql://reader@db/x"),
        ("LAKE", "abfss://container@account.example/x"),
        ("FEED", "https://example.org/@scope/package?user=a@b.org"),
        ("XLA_FLAGS", "--design=1 --max_tokens=30"),
        ("MODEL", "team/sk-learn-model-of-many-many-many-words-2024"),
    ],
)
def test_an_ordinary_variable_is_taken(name, value):
    assert not is_secret(name, value)


@pytest.mark.parametrize(
    ("written", "instead"),
    [
        (f"git+https://{MARK}@example.org/x.git@v1", "git+https://${PIP_TOKEN}@example.org/x.git@v1"),
        (f"a @ https://${{USER}}:{MARK}@example.org/a.whl", "a @ https://${USER}:${PIP_TOKEN}@example.org/a.whl"),
        (f"--index-url https://me:me{MARK}@example.org", "--index-url https://me:${PIP_TOKEN}@example.org"),
        ("a @ https://a:example@example.org/example.whl", "a @ https://a:${PIP_TOKEN}@example.org/example.whl"),
    ],
)
def test_a_login_in_a_requirement_is_refused_and_the_advice_is_taken(written, instead):
    with pytest.raises(InputError) as caught:
        load_job(JOB, {"env.pip": ["plain", written]})
    assert "env.pip.1" in str(caught.value) and f"`{instead}`" in str(caught.value) and MARK not in str(caught.value)
    assert load_job(JOB, {"env.pip": [instead], "env.secrets": ["PIP_TOKEN"]}).job.env.pip == [instead]


def test_a_secret_in_any_other_setting_is_refused_at_its_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text(
        f"kind: robust-rl\ntags: {{source: 'https://me:{MARK}@example.org'}}\nenv:\n  id: CartPole-v1\n"
        f"  params: {{api_key: {MARK}}}\nlearner: {{name: ppo}}\nuncertainty: {{set: contamination}}\n"
    )
    with pytest.raises(InputError) as caught:
        raykiln.check(path)
    assert [(each.place[-1], each.key) for each in caught.value.problems] == [
        ("2", "tags.source"),
        ("5", "env.params.api_key"),
    ]


def test_a_null_removes_a_variable_and_a_requirements_secret_must_be_named(monkeypatch):
    job = {**JOB, "env": {**JOB["env"], "vars": {"PGPASSWORD": MARK}, "pip": ["git+https://${KEY}@example.org/x"]}}
    monkeypatch.setenv("KEY", MARK)
    with pytest.raises(InputError, match=r"env.pip.0: uses KEY of your shell.*env.secrets"):
        raykiln.submit(job, ["env.vars.PGPASSWORD=null"])


def test_a_shared_copy_has_only_the_names_and_is_not_run_as_it_is():
    values = load_job(JOB, {"env.vars": {"PLAIN": MARK}}).job.values()
    values["env"]["pip"] = [f"a @ https://{MARK}@example.org/a.whl"]
    shared = shareable(values)
    assert MARK not in str(shared) and list(shared["env"]["vars"]) == ["PLAIN"]
    assert shared | {"env": None} == values | {"env": None}
    with pytest.raises(InputError, match=r"env.vars.PLAIN: is \(withheld\)"):
        load_job(shared)
