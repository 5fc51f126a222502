"""Commands that need no cluster."""

import json
import re

import pytest

import raykiln
from raykiln.services.processes import free_ports
from support.cli import Cli
from support.runs import make_run


@pytest.fixture
def cli(cli):
    return cli.in_process()


@pytest.fixture
def job(cli):
    (cli.cwd / "job.yaml").write_text(cli("init", "llm.pretrain").stdout)
    return "job.yaml"


def test_check_prints_the_plan_of_the_file_that_init_prints(cli, job):
    report = cli.json("check", job, "train.steps=1e3", "resources.workers=1")
    assert (report["plan"]["tokens"], report["placement"]["workers"]) == (1000 * 24 * 128, 1)
    assert f"{report['plan']['parameters']:,}" in cli("check", job).stdout


def test_init_overwrites_nothing(cli, job):
    (cli.cwd / job).write_text("mine")
    assert "Choose another name" in cli("init", "llm.pretrain", "-o", job, code=2).stderr
    assert (cli.cwd / job).read_text() == "mine"


def test_a_plug_in_is_listed_with_the_built_in_kinds(cli):
    assert {"counter", "llm.pretrain"} <= {kind["name"] for kind in cli.json("kinds")}
    assert cli.json("schema", "counter")["properties"]["kind"]["const"] == "counter"


@pytest.mark.parametrize("words", [["--help"], ["check", "job.yaml"], ["ls"], ["status", "abc"], ["metrics", "abc"]])
def test_quick_commands_import_nothing_heavy(cli, job, words):
    make_run(cli.home / "runs", run_id="abc", status="stopped")
    profile = Cli(cli.home, cli.cwd)(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = set(re.findall(r"\| +(\w+)$", profile, re.MULTILINE))
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "mlflow", "numpy", "pyarrow", "datasets", "deepspeed", "requests"}
    assert not imported & {"boto3", "matplotlib"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.stpes=1"], "override train.stpes: unknown key. Did you mean steps?"),
        (["data.files=none/*.txt"], "matches no file"),
        (["resources.workers=4096", "train.batch=4096"], "can never run"),
        (["resources.gpu_type=Z9000"], "no node has Z9000"),
        (["env.secrets=NOT_SET_ANYWHERE"], "NOT_SET_ANYWHERE is not set"),
        (["--storage", "job.yaml/runs"], "Choose another --storage"),
        (["--address", "http://[bad"], "is not a valid address"),
        (["--address", "nonsense"], "is no address"),
    ],
)
def test_bad_input_exits_2_before_anything_starts(cli, job, words, message):
    result = cli("run", job, *words, "--json", code=2)
    assert message in result.stderr
    assert message in json.loads(result.stdout)["error"]
    assert not list(cli.home.glob("services/*.log")) and not list(cli.home.glob("runs/*"))


def test_a_closed_address_is_named(cli, job):
    address = f"http://127.0.0.1:{free_ports({'port': 0})['port']}"
    assert f"No Ray dashboard answers at {address}" in cli("submit", job, code=2, env={"RAY_ADDRESS": address}).stderr


def test_a_job_for_a_larger_cluster_checks_with_a_warning(cli, job):
    large = ["resources.workers=4096", "train.batch=4096"]
    assert "cannot run on this machine" in cli.json("check", job, *large)["warnings"][0]
    assert "can never run" in cli("check", job, *large, "--deep", code=2).stderr


def test_runs_read_without_a_cluster(cli):
    folder = make_run(cli.home / "runs", run_id="abc", name="[red]x", status="failed", reason="a bug")
    folder.append_log(1, b"first \x1b]0;title\x07\n")
    folder.append_log(2, b"second\n")
    with folder.journal(1) as journal:
        journal.log(1, {"loss": 2.5, "norm": float("inf")})
    assert cli.json("ls") == [cli.json("status", "abc")] == [cli.json("wait", "abc", code=1)]
    assert cli.json("ls") == [raykiln.open_run("abc").to_json()]
    assert cli.json("metrics", "abc") == {"loss": [[1, 2.5]], "norm": [[1, None]]}
    assert re.fullmatch(r"first [^\x1b]*\nsecond\n", cli("logs", "abc", "-f").stdout)
    assert re.search(r"abc +\[red\]x +llm.pretrain +failed .* a bug", cli("ls").stdout)
    assert "Did you mean loss?" in cli("metrics", "abc", "los", code=2).stderr
    assert "no checkpoint yet" in cli("llm", "generate", "abc", code=2).stderr


def test_a_table_aligns_wide_characters_and_never_wraps(cli):
    make_run(cli.home / "runs", run_id="a", name="模型", status="stopped")
    make_run(cli.home / "runs", run_id="b", name="x" * 60, status="stopped")
    lines = cli("ls", env={"COLUMNS": "20"}).stdout.replace("模型", "wide").splitlines()
    assert len(lines) == 3 and {line.index("llm.pretrain") for line in lines[1:]} == {lines[0].index("KIND")}


def test_resume_refuses_another_job_and_a_finished_one(cli):
    make_run(cli.home / "runs", run_id="abc", status="stopped")
    make_run(cli.home / "runs", run_id="done", status="succeeded")
    assert "train.steps: cannot change from 1000 to 5" in cli("resume", "abc", "train.steps=5", code=2).stderr
    assert "has finished" in cli("resume", "done", code=2).stderr
