"""Fine-tuning, against `transformers` and `peft` on one row at a time."""

import json
import shutil

import numpy as np
import pandas
import pytest
import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import raykiln
from raykiln.checks.job import load_job
from raykiln.engines.gradient.order import shuffled_indices
from raykiln.errors import InputError
from raykiln.kinds.llm.finetune.packing import pack
from raykiln.kinds.llm.finetune.tuned import TunedModel
from raykiln.plugins.models import copy_model
from raykiln.runs.folder import RunFolder
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from raykiln.testing.subject import run_short_version
from support.tuning import in_bf16, loss_of, mean_loss, pairs, tiny_base, tuning_job, write_rows

VAL = pairs(3, 1)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {}),
        ("qwen2_moe", {"train.activation_checkpointing": True}),
        ("phi3", {"lora": None}),
        ("mixtral", {"lora": None}),
        ("gpt2", {}),
    ],
)
def test_a_killed_run_resumes_and_transformers_reproduces_its_losses(tmp_path, model_type, changes):
    base = tiny_base(tmp_path, model_type)
    (file := tmp_path / "job.yaml").write_text(json.dumps(tuning_job(tmp_path, base)))
    run = run_short_version(file, changes, model_type, "kill")
    assert (run.status, len(run.record.attempts)) == ("succeeded", 2)
    assert run.record.attempts[1].from_step > 0
    export, loss = raykiln.export(run, tmp_path / "merged"), run.result["val_loss"]
    assert run.result["baselines"]["base"]["val_loss"] == pytest.approx(loss_of(base, VAL), abs=1e-5)
    assert loss_of(export, VAL) == pytest.approx(loss, abs=1e-5)
    assert loss < loss_of(base, VAL) - 0.02
    for name in ("tokenizer_config.json", "generation_config.json"):
        assert (export / name).read_bytes() == (tmp_path / model_type / name).read_bytes()
    with safe_open(export / "model.safetensors", "pt") as ours, safe_open(f"{base}/model.safetensors", "pt") as theirs:
        assert ours.keys() == theirs.keys()
    if "lora" in changes:
        return
    for checkpoint in run.folder.checkpoints.committed():
        with safe_open(checkpoint.store.path("rank-00000.safetensors"), "pt") as saved:
            assert all(".lora_" in key and ".experts." not in key for key in saved.keys())  # noqa: SIM118
    adapter = raykiln.export(run, tmp_path / "adapter", adapter=True)
    network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    assert mean_loss(network, adapter, VAL).item() == pytest.approx(loss, abs=1e-5)
    assert raykiln.evaluate(adapter, pandas.DataFrame(VAL))["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(("model_type", "packs"), [("gemma2", True), ("bloom", False), ("mamba", False)])
def test_the_steps_are_those_of_a_plain_loop_over_single_rows(tmp_path, model_type, packs):
    """The third batch is short, and the micro-batches are uneven."""
    base, rows = tiny_base(tmp_path, model_type), pairs(10)
    changes = {"lora": None, "train.micro_batch": 3, "optimizer.min_lr_fraction": 1}
    run = raykiln.run(tuning_job(tmp_path, base), changes, local=True)
    network = AutoModelForCausalLM.from_pretrained(base)
    optimizer, order = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0), shuffled_indices(range(14), 10, 0)
    losses, norms = [], []
    for batch in (order[:4], order[4:8], order[8:10], order[10:]):
        (loss := mean_loss(network, base, [rows[each] for each in batch])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [value for _, value in run.metrics()["train/loss"]] == pytest.approx(losses, rel=1e-4)
    assert [value for _, value in run.metrics()["train/grad_norm"]] == pytest.approx(norms, rel=1e-3)
    assert raykiln.load_model(run).model.traits.packs == packs


def test_packing_keeps_every_target_and_pads_little():
    random = np.random.default_rng(0)
    rows = [(random.integers(1, 99, size), np.arange(size) >= size // 2) for size in random.integers(20, 140, 32)]
    tokens, targets, positions = pack(rows, torch.device("cpu"), longest_line=512)
    padded = pack(rows, torch.device("cpu"), longest_line=None).tokens
    assert (tokens == 0).sum() < (padded == 0).sum() / 5
    starts = ((positions == 0) & (tokens > 0)).nonzero().tolist()
    found = {tuple(tokens[line, at : at + 19].tolist()): (line, at) for line, at in starts}
    for ids, scored in rows:
        line, at = found[tuple(ids[:19])]
        assert targets[line, at : at + len(ids) - 1].tolist() == np.where(scored, ids, -100)[1:].tolist()
    assert (targets >= 0).sum() == sum(scored.sum() for _, scored in rows)


def test_no_line_is_longer_than_the_context():
    rows = [(np.ones(size, int), np.ones(size, bool)) for size in (1800, 1100, 1100, 1100)]
    assert pack(rows, torch.device("cpu"), longest_line=2048).tokens.shape == (4, 1799)


def test_a_model_that_learnt_from_chats_is_asked_in_chats_and_stops_at_its_end_token(tmp_path):
    job = tuning_job(tmp_path, base := tiny_base(tmp_path, "llama"))
    Store(tmp_path / "llama").write_json("generation_config.json", {"eos_token_id": 258})
    chats = [[{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "ok"}] for row in pairs(8)]
    job["data"] = {"files": write_rows(tmp_path / "chats.jsonl", [{"messages": each} for each in chats])}
    run = raykiln.run(job, {"lora": None, "optimizer.lr": 3e-2, "train.steps": 12}, local=True)
    assert raykiln.predict(run, pandas.DataFrame({"prompt": ["1 new:"]}))["prediction"].tolist() == ["ok"]
    assert AutoModelForCausalLM.from_pretrained(
        raykiln.export(run, tmp_path / "out")
    ).generation_config.eos_token_id == [256, 258]
    assert AutoModelForCausalLM.from_pretrained(base).generation_config.eos_token_id == 258


def test_one_long_row_does_not_shrink_every_micro_batch(tmp_path):
    job = tuning_job(tmp_path, tiny_base(tmp_path, "llama", max_position_embeddings=4096))
    write_rows(tmp_path / "train.jsonl", [*pairs(40), {"prompt": "a", "completion": "b" * 4000}])
    assert raykiln.check(job, ["train.batch=16"], deep=True).plan["micro_batch"] == 16


def test_small_tensors_keep_their_precision_beside_matrices_in_bf16(tmp_path):
    base = in_bf16(tiny_base(tmp_path, "llama"))
    weights = load_file(f"{base}/model.safetensors") | {"model.norm.weight": torch.full((32,), 1.003)}
    save_file({name: each.clone() for name, each in weights.items()}, f"{base}/model.safetensors", {"format": "pt"})
    run = raykiln.run(tuning_job(tmp_path, base), {"train.precision": "bf16"}, local=True)
    assert run.result["baselines"]["base"]["val_loss"] == pytest.approx(loss_of(base, VAL), abs=1e-5)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """In bf16, on a base that is stored so, with a template."""
    root = tmp_path_factory.mktemp("tuned")
    job = tuning_job(root, in_bf16(tiny_base(root, "qwen3")))
    changes = {"train.precision": "bf16", "train.samples": 2, "data.template": "Q {prompt}\nA {completion}"}
    return raykiln.run(job, changes, local=True, storage=root / "runs")


def written(rows):
    return [{"prompt": f"Q {row['prompt']}\nA", "completion": f" {row['completion']}"} for row in rows]


def test_a_run_in_bf16_reports_the_loss_of_its_export(tuned, tmp_path, cli):
    export = raykiln.export(tuned, tmp_path / "export")
    assert loss_of(export, written(VAL)) == pytest.approx(tuned.result["val_loss"], abs=1e-4)
    renamed = write_rows(tmp_path / "new.jsonl", [{"q": row["prompt"], "a": row["completion"]} for row in VAL])
    scores = raykiln.evaluate(export, renamed, prompt_field="q", completion_field="a")
    assert scores["loss"] == pytest.approx(tuned.result["val_loss"], abs=1e-4)
    halved = raykiln.export(tuned, tmp_path / "halved", dtype="bfloat16")
    assert AutoModelForCausalLM.from_pretrained(halved).dtype == torch.bfloat16
    with pytest.raises(InputError, match="Did you mean adapter"):
        raykiln.export(tuned, tmp_path / "wrong", adaptor=True)


def test_predict_and_the_report_answer_as_transformers_does(tuned, tmp_path):
    export = raykiln.export(tuned, tmp_path / "export")
    network, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    prompt = tokenizer(written(VAL)[0]["prompt"], return_tensors="pt")
    theirs = network.generate(**prompt, max_new_tokens=6, suppress_tokens=list(range(128, 264)))[0, -6:]
    model = raykiln.load_model(tuned)
    model.conventions.generation["suppress_tokens"] = list(range(128, 264))  # A random model's bytes are no UTF-8.
    assert model.predict(pandas.DataFrame(VAL[:1]), max_tokens=6) == [tokenizer.decode(theirs).removeprefix(" ")]
    answers = tuned.folder.artifacts.read_json("answers.json")
    assert [(each["prompt"], each["wanted"]) for each in answers] == [tuple(row.values()) for row in written(VAL[:2])]
    assert any(each["before"] != each["after"] for each in answers)
    assert "Answers before and after, 2 of 2" in tuned.folder.artifacts.read("report.html").decode()


def test_the_registry_gets_a_folder_for_transformers_and_a_run_is_a_base(tuned, tmp_path):
    copy_model(tuned.folder, copy := RunFolder(Store(tmp_path / "registered")), raykiln.load_model(tuned))
    loss = tuned.result["val_loss"]
    assert loss_of(model_folder(copy).root, written(VAL)) == pytest.approx(loss, abs=1e-4)
    assert isinstance(raykiln.load_model(copy.store.root), TunedModel)
    changes = {"train.steps": 1, "optimizer.warmup_steps": 0, "data.template": "Q {prompt}\nA {completion}"}
    again = raykiln.run(tuning_job(tmp_path, str(tuned.dir)), changes, local=True)
    assert again.result["baselines"]["base"]["val_loss"] == pytest.approx(loss, abs=1e-4)


def test_an_adapter_finds_its_base_again_and_refuses_another(tmp_path):
    base = tiny_base(tmp_path, "llama")
    run = raykiln.run(tuning_job(tmp_path, base), {"train.steps": 1, "optimizer.warmup_steps": 0}, local=True)

    def loss_without_the_cache():
        shutil.rmtree(tmp_path / "home/cache/models", ignore_errors=True)
        return raykiln.evaluate(run, pandas.DataFrame(VAL))["loss"]

    assert loss_without_the_cache() == pytest.approx(run.result["val_loss"], abs=1e-5)
    in_bf16(base)
    with pytest.raises(InputError, match=f"built on an earlier state of {base}"):
        loss_without_the_cache()


def test_lora_is_the_default_and_null_turns_it_off_for_good(tmp_path):
    job = {"kind": "llm.finetune", "model": {"init_from": "acme/model"}, "data": {"files": "example:orders.jsonl"}}
    usual, full = load_job(job).job, load_job(job, ["lora=null"]).job
    assert (usual.lora.rank, usual.optimizer.lr, full.lora, full.optimizer.lr) == (16, 4e-4, False, 2e-5)
    assert load_job(full.stored_values()).job == full == load_job(job | {"lora": None}).job


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("lora.targets=q_prj", "lora.targets: the model has no linear layer 'q_prj'. It has down_proj"),
        ("model.context=600", "model.context: is 600, .* has 512 positions"),
        ("data.prompt_field=promt", "no column 'promt'. Did you mean prompt.*data.prompt_field"),
        ("data.template=Q: {prompt}", "data.template: expected chat, or a text with"),
    ],
)
def test_a_bad_job_fails_its_quick_check(tmp_path, change, words):
    with pytest.raises(InputError, match=words):
        raykiln.check(tuning_job(tmp_path, tiny_base(tmp_path, "llama")), [change])
