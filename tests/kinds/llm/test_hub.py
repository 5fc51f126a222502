"""Models, tokenizers and data sets by hub id, through the real clients and a small hub on loopback."""

import json
import multiprocessing
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from raykiln.checks.job import load_job
from raykiln.client.forks import Fork
from raykiln.errors import InputError, ServiceError
from raykiln.kinds.llm.hf.tokenizer import train_bpe
from raykiln.kinds.llm.pretrain.driver import validation_tokens
from raykiln.kinds.llm.toy import write_tiny_base
from raykiln.storage.store import Store
from support.hub import Hub, changes_of_data, commit_of, files_of, point_the_clients, prepare
from support.runs import make_run
from support.s3_proxy import serving
from support.text import make_prose

CASES = Path(__file__).parents[2] / "fixtures/cases"
DATA = {"dataset": "acme/prose", "text_field": "body"}


def rows(count):
    return {"train.jsonl": "".join(json.dumps({"body": make_prose(5, seed)}) + "\n" for seed in range(count)).encode()}


def words(size):
    return {"tokenizer.json": train_bpe([make_prose(200)], size).to_str().encode()}


def model(name):
    return {path.name: path.read_bytes() for path in (CASES / name).iterdir()}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(Hub()) as hub:
        hub.downloads = tmp_path_factory.mktemp("hf")
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(hub.downloads), "HF_HUB_OFFLINE": "0"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), point_the_clients, (variables,)) as node:
            hub.call = lambda function, *arguments: node.submit(function, *arguments).result()
            yield hub


@pytest.fixture
def hub(served):
    served.revisions, served.fault = {}, lambda path: None
    shutil.rmtree(served.downloads, ignore_errors=True)
    served.first = {
        "data.dataset": f"acme/prose@{served.push('datasets/acme/prose', rows(50), 'v1')}",
        "data.tokenizer": f"acme/words@{served.push('acme/words', words(300), 'v1')}",
        "model.init_from": f"acme/model@{served.push('acme/model', model('chat-model'), 'refs/pr/1')}",
    }
    return served


def move_on(hub):
    hub.push("datasets/acme/prose", rows(60))
    hub.push("acme/words", words(310))
    hub.push("acme/model", model("bos-model"))


def loaded(data, init_from=None):
    return load_job({"kind": "llm.pretrain", "data": data, "model": {"context": 8, "init_from": init_from}})


def start(hub, storage, job, **record):
    """A run that has prepared its data and has a checkpoint, and what it prepared."""
    run = make_run(storage, job.job, **record)
    prepared = hub.call(prepare, run)
    run.checkpoints.commit(1, 1, {}, {}, keep=1)
    return run, prepared


def test_a_data_set_gives_the_tokens_of_the_same_rows_in_a_file_and_a_revision_chooses_them(hub, tmp_path):
    (file := tmp_path / "same.jsonl").write_bytes(rows(50)["train.jsonl"])
    (tokenizer := tmp_path / "tokenizer.json").write_bytes(words(300)["tokenizer.json"])
    move_on(hub)
    local, tagged, newest = (
        start(hub, tmp_path, loaded(DATA | data))[1]
        for data in (
            {"dataset": None, "files": str(file), "tokenizer": str(tokenizer)},
            {"dataset": "acme/prose@v1", "tokenizer": "acme/words@v1"},
            {"tokenizer": "acme/words"},
        )
    )
    assert (tagged.plan, tagged.fingerprint) == (local.plan, local.fingerprint)
    assert (tagged.plan.facts["vocabulary"], newest.plan.facts["vocabulary"]) == (300, 310)
    assert newest.plan.facts["train_tokens"] > tagged.plan.facts["train_tokens"]


@pytest.mark.parametrize("key", ["data.tokenizer", "model.init_from"])
def test_a_resume_a_fork_and_a_loaded_model_keep_to_the_first_commits_and_need_no_hub(hub, tmp_path, key):
    job = loaded(DATA | {"tokenizer": "acme/words"}) if key == "data.tokenizer" else loaded(DATA, "acme/model")
    run, first = start(hub, tmp_path, job)
    fork = make_run(tmp_path, job.job)
    fork.write_record(Fork.of(run, None, job).copy_into(fork, fork.record()))
    move_on(hub)
    shutil.rmtree(hub.downloads)
    hub.paths.clear()
    assert hub.call(prepare, run) == hub.call(prepare, fork) == first
    assert len(hub.call(validation_tokens, run, Store(tmp_path))) == first.plan.facts["val_tokens"]
    assert hub.call(changes_of_data, run) is None
    assert hub.paths == []
    assert run.settled() == {each: hub.first[each] for each in ("data.dataset", key)}

    for name in ("tokens", "tokenizers", "models"):
        Store(tmp_path).remove(name)
    assert hub.call(prepare, run) == first
    assert start(hub, tmp_path, job)[1].fingerprint != first.fingerprint


def test_a_sweeps_trials_share_a_commit_also_in_a_mix(hub, tmp_path):
    job = loaded({"mix": {"prose": DATA}, "tokenizer": "acme/words"})
    sweep = make_run(tmp_path, job.job).record().id
    _, first = start(hub, tmp_path, job, parent=sweep)
    move_on(hub)
    trial, second = start(hub, tmp_path, job, parent=sweep)
    assert second.fingerprint == first.fingerprint
    assert trial.settled()["data.mix.prose.dataset"] == hub.first["data.dataset"]


def test_a_run_from_before_the_commits_were_kept_gets_them_only_while_its_data_is_the_same(hub, tmp_path):
    run, first = start(hub, tmp_path, loaded(DATA))
    run.control.remove("settled.json")
    move_on(hub)
    with pytest.raises(InputError, match="the data set acme/prose differs"):
        hub.call(prepare, run)
    assert run.settled() == {}
    hub.push("datasets/acme/prose", rows(50))
    assert (hub.call(prepare, run), run.settled()) == (first, {"data.dataset": hub.first["data.dataset"]})


@pytest.mark.parametrize(
    ("data", "init_from", "message"),
    [
        ({"dataset": "acme/gone"}, None, "data.dataset: acme/gone is no data set that the hub shows"),
        ({"dataset": "acme/prose@v9"}, None, "data.dataset: acme/prose has no revision v9"),
        ({"split": "test"}, None, "data.dataset: acme/prose cannot be loaded: Unknown split"),
        ({"tokenizer": "acme/gone"}, None, "data.tokenizer: acme/gone is nothing on this machine, and no model"),
        ({"tokenizer": "acme/bare"}, None, r"data.tokenizer: acme/bare@\w+ has no tokenizer.json"),
        ({}, "acme/gated", "model.init_from: acme/gated is gated. Ask for access"),
        ({}, "acme/gone", "model.init_from: acme/gone is nothing on this machine, and no model"),
        ({}, "acme/bare", r"model.init_from: acme/bare@\w+ has no .*give a model in safetensors"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, tmp_path, data, init_from, message):
    hub.push("acme/bare", {"config.json": model("chat-model")["config.json"]})
    hub.push("acme/gated", model("chat-model"))
    with pytest.raises(InputError, match=message):
        start(hub, tmp_path, loaded(DATA | data, init_from))


@pytest.mark.parametrize("fault", ["drop", 503])
@pytest.mark.parametrize("where", ["/", "tokenizer.json", "chat_template.jinja", "train.jsonl"])
def test_a_network_fault_is_not_taken_for_a_missing_file(hub, tmp_path, where, fault):
    hub.fault = lambda path: where in path and fault
    with pytest.raises(ServiceError, match=r"did not answer .* Check the network"):
        start(hub, tmp_path, loaded(DATA, "acme/model@refs/pr/1"))


def test_a_mirrors_plain_404_is_a_missing_file(hub, tmp_path):
    hub.fault = lambda path: path.endswith("special_tokens_map.json") and 404
    assert start(hub, tmp_path, loaded(DATA | {"tokenizer": "acme/words"}))[1].plan.facts["vocabulary"] == 300


def test_another_commits_download_does_not_stand_in_when_the_hub_is_down(hub, tmp_path):
    start(hub, tmp_path, loaded(DATA))
    commit, hub.fault = hub.push("datasets/acme/prose", rows(60)), lambda path: "drop"
    with pytest.raises(ServiceError, match="did not answer"):
        start(hub, tmp_path, loaded(DATA | {"dataset": f"acme/prose@{commit}"}))
    assert start(hub, tmp_path / "new cache", loaded(DATA))[0].settled() == {"data.dataset": hub.first["data.dataset"]}


def test_a_hub_that_stays_silent_is_not_waited_for(hub):
    over = threading.Event()
    hub.fault = lambda path: over.wait(20) and "drop"
    try:
        with pytest.raises(ServiceError, match=r"did not answer \(\w*Timeout\)"):
            hub.call(commit_of, "acme/words", 0.1)
    finally:
        over.set()


@pytest.mark.parametrize("status", [401, 429])
def test_a_download_still_serves_when_the_hub_refuses_the_job(hub, tmp_path, status):
    """As when a private model was downloaded with a token that the job lacks."""
    job = loaded(DATA, "acme/model")
    first = start(hub, tmp_path, job)[1]
    hub.fault = lambda path: status
    assert start(hub, tmp_path, job)[1] == first


def test_a_kind_gets_the_files_of_a_hubs_model_without_its_code_or_pickles(hub):
    hub.push("acme/model", model("bos-model") | {"modeling.py": b"1", "pytorch_model.bin": b"2"})
    assert hub.call(files_of, "acme/model") == model("bos-model")
    assert hub.call(files_of, hub.first["model.init_from"]) == model("chat-model")


def test_another_architecture_is_fetched_without_its_pickles_or_code_and_resumes_without_the_hub(hub, tmp_path):
    files = {each.name: each.read_bytes() for each in Path(write_tiny_base(tmp_path / "base", "qwen3")).iterdir()}
    hub.push("acme/qwen", files | {"pytorch_model.bin": b"", "modeling.py": b""})
    job = {"kind": "llm.finetune", "model": {"init_from": "acme/qwen"}, "data": {"files": "example:orders.jsonl"}}
    run, first = start(hub, tmp_path, load_job(job))
    assert first.data.base.files.read("model.safetensors") == files["model.safetensors"]
    assert not [path for path in hub.paths if "acme/qwen" in path and path.endswith((".bin", ".py"))]
    hub.fault = lambda path: 503
    assert hub.call(prepare, run).fingerprint == first.fingerprint
