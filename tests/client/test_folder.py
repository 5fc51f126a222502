"""Which files of a script's folder travel with it."""

import secrets
import subprocess

import pytest

import raykiln
from support.leaks import files_that_hold
from support.scripts import script_job


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_the_files_that_travel_are_those_that_git_would_add(tmp_path):
    job = script_job(folder := tmp_path / "repository/project", "")
    rules = {
        "../.gitignore": "*.ckpt\n/top.txt\nproject/named.txt\n",
        ".gitignore": "# notes\r\ndata/**\r\n!data/keep.csv\r\nbuild/\r\n*.log\r\n/only-here\r\n\\#hash\r\nspaced \r\n",
        "src/.gitignore": "!wanted.log\n*.tmp\n/own/\n!build/inner\n",
        "src/deep/.gitignore": "*\n!*.py\n",
    }
    names = "a.ckpt top.txt named.txt data/a.csv data/keep.csv data/sub/b.csv build/x only-here #hash spaced a.log"
    names += " a.tmp src/only-here src/wanted.log src/other.log src/a.tmp src/own/a.py src/lib/own/a.py src/build/inner"
    names += " src/deep/a.py src/deep/a.txt src/deep/more/b.py lib/build é.py excluded"
    write(folder, rules | dict.fromkeys(names.split(), ""))
    subprocess.run(["git", "init", "-q", folder.parent], check=True)
    write(folder, {"../.git/info/exclude": "excluded\n"})
    listed = subprocess.check_output(["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=folder, text=True)
    assert raykiln.check(job).travels["code"] == sorted(listed.split("\0")[:-1])


def test_files_with_secrets_never_travel_and_are_named(tmp_path, monkeypatch):
    mark = secrets.token_hex(20)
    monkeypatch.setenv("MY_KEY", mark)
    script = "(OUT / 'seen.json').write_text(json.dumps([str(each) for each in Path().rglob('*') if each.is_file()]))"
    job = script_job(folder := tmp_path / "project", script, env={"secrets": ["MY_KEY"]})
    other = secrets.token_hex(32)
    named = [".env", "sub/.env.local", "prod.env", "id_rsa", "tls.key", ".netrc", "credentials.json", "secrets.yaml"]
    holding = {
        "notes.md": f"my key is {mark}",
        "hub.py": f"login('hf_{other}')",
        "server.pem": f"-----BEGIN RSA PRIVATE KEY-----\n{other}\n",
        "account.json": f'{{"private_key": "-----BEGIN PRIVATE KEY-----\\n{other}"}}',
        "config.yaml": f"db:\n  password: {other}\n",
        "db.toml": f'url = "postgres://me:{other}@db/runs"\n',
    }
    harmless = {
        ".env.example": "TOKEN=\n",
        "tokenizer.json": '{"pad_token": "<pad>", "vocab": {"password": 7, "secret": 8}}',
        "secrets.py": "KEY = os.environ['MY_KEY']\n",
        "ca.pem": f"-----BEGIN CERTIFICATE-----\n{'A' * 64}\n",
        "model.yaml": "max_token: 30\napi_key: ${oc.env:KEY}\n",
    }
    write(folder, dict.fromkeys([*named, ".aws/config", "../.ssh/work"], other) | holding | harmless)
    (folder / "link").symlink_to(tmp_path / ".ssh/work")
    assert raykiln.check(job).travels["withheld"] == sorted([*named, *holding, ".aws/", "link"])
    notices = []
    run = raykiln.run(job, local=True, notify=notices.append)
    assert sorted(run.folder.outputs.read_json("seen.json")) == sorted([*harmless, "job.yaml", "train.py"])
    assert any("may hold secrets: .aws/, .env" in each for each in notices)
    assert not files_that_hold(mark, run.dir) and not files_that_hold(other, run.dir)


def test_environments_runs_and_loops_of_links_stay_behind(tmp_path):
    job = script_job(tmp_path, "")
    write(tmp_path, {"env/pyvenv.cfg": "", "env/lib/x.py": "", "__pycache__/a.pyc": ""})
    (tmp_path / "loop").symlink_to(".")
    (tmp_path / "dangling").symlink_to("gone")
    raykiln.run(job, local=True, storage=tmp_path / "runs")
    assert raykiln.check(job).travels["code"] == ["job.yaml", "train.py"]


def test_a_large_folder_is_refused_before_it_is_read_with_the_limit_and_the_cause(tmp_path, monkeypatch):
    job = script_job(tmp_path, "")
    write(tmp_path, {f"images/{number}": "" for number in range(20)})
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(raykiln.InputError, match=r"more than 50 MiB, much of it in weights.bin. List data under"):
        raykiln.run(job, local=True)
    assert not raykiln.list_runs()
    write(tmp_path, {".gitignore": "*.bin"})
    monkeypatch.setattr("raykiln.client.folder.MOST_FILES", 10)
    with pytest.raises(raykiln.InputError, match="more than 10 files, much of it in images/"):
        raykiln.check(job)


def test_a_name_that_is_not_utf_8_is_refused_with_the_fix(tmp_path):
    write(tmp_path, {"caf\udce9.txt": ""})
    with pytest.raises(raykiln.InputError, match=r"caf.xe9.txt' is not UTF-8. Rename it"):
        raykiln.check(script_job(tmp_path, ""))


@pytest.mark.parametrize(
    ("files", "words"),
    [({".gitignore": "*.py"}, "as git ignores it"), ({"train.py": f"'hf_{secrets.token_hex(32)}'"}, "hold a secret")],
    ids=["ignored", "secret"],
)
def test_a_script_that_would_not_travel_is_refused(tmp_path, files, words):
    job = script_job(tmp_path, "")
    write(tmp_path, files)
    with pytest.raises(raykiln.InputError, match=f"command: train.py does not travel .*{words}"):
        raykiln.check(job)
