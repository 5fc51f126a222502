"""Architectures that have no code here: their blocks, pretraining, and what they may run."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import raykiln
from raykiln.checks.job import load_job, preflight
from raykiln.errors import InputError
from raykiln.kinds.llm import scoring
from raykiln.kinds.llm.assembly import Assembly
from raykiln.kinds.llm.hf.screening import Allowed
from raykiln.kinds.llm.model.shape import AnyShape
from raykiln.kinds.llm.model.wrapped import imbalance
from raykiln.kinds.llm.optim.settings import BlockNames
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.trained import load_origin
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import read_metrics
from raykiln.storage.store import Store
from support.distributed import on_processes
from support.tuning import in_bf16, loss_of, pairs, tiny_base, train_in_turn, tuning_job

TOKENS = torch.arange(5, 25)[None]
OWN_CODE = """
from pathlib import Path
from transformers import LlamaForCausalLM

Path({mark!r}).touch()


class Doubling(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
"""


def pretraining(prose, **model):
    return {
        "kind": "llm.pretrain",
        "data": {"files": str(prose), "val_fraction": 0.003},
        "model": {"context": 16, **model},
        "optimizer": {"lr": 1e-3, "warmup_steps": 0},
        "train": {"steps": 4, "batch": 4, "precision": "fp32", "eval_every": 4},
        "checkpoint": {"every": 2},
    }


@pytest.mark.parametrize("model_type", ["phi3", "gpt2", "gpt_neox", "falcon", "gpt_bigcode", "codegen", "deepseek_v3"])
def test_a_fused_layer_is_cut_where_its_values_are(tmp_path, model_type):
    """A lone token can only attend to itself, so queries and keys get no gradient from it."""
    base = tiny_base(tmp_path, model_type, num_hidden_layers=1)
    assembly, network = Assembly(Store(Path(base)), Allowed(), BlockNames()), AutoModelForCausalLM.from_pretrained(base)
    before = network(TOKENS).logits
    assembly.changes.apply(network)
    torch.testing.assert_close(network(TOKENS).logits, before)
    network(TOKENS[:, :1]).logits.square().sum().backward()
    moved = {
        (assembly.model.blocks[f"network.{name}"], share)
        for name, each in network.named_parameters()
        if name.endswith(("query.weight", "key.weight", "value.weight"))
        for share in [(each.grad.abs().amax(dim=1) > 1e-4).float().mean().item()]
    }
    assert moved == {("qk", 0.0), ("vo", 1.0)}


def test_check_prints_the_blocks_and_a_key_corrects_them(tmp_path, prose):
    job = pretraining(prose, init_from=tiny_base(tmp_path, "qwen3_moe"))
    plan = raykiln.check(job).plan
    assert (plan["block_qk"], plan["block_head"]) == ("self_attn.q_proj, self_attn.k_proj", "lm_head")
    assert plan["block_ffn"] == "mlp.experts.gate_up_proj, mlp.experts.down_proj, mlp.gate"
    assert "q_norm" in plan["block_norm"]
    assert plan["parameters"] == AutoModelForCausalLM.from_pretrained(job["model"]["init_from"]).num_parameters()
    plan = raykiln.check(job, {"optimizer.blocks.norm": "mlp.gate", "optimizer.blocks.qk": ["?_norm"]}).plan
    assert ("mlp.gate" in plan["block_norm"], "k_norm" in plan["block_qk"]) == (True, True)
    with pytest.raises(InputError, match=r"optimizer.blocks.vo: 'mlp.gat' matches no parameter. Did you mean mlp.gate"):
        raykiln.check(job, ["optimizer.blocks.vo=mlp.gat"])


def test_the_rows_of_a_fused_layer_move_at_their_blocks_rates(tmp_path, prose):
    """Adam's first step moves every weight by the rate."""
    base = tiny_base(tmp_path, "gpt_neox")
    changes = {
        "optimizer.weight_decay": 0,
        "optimizer.min_lr_fraction": 1,
        "optimizer.schedule": "wsd",
    }
    changes |= {"train.steps": 3, "train.eval_every": 1, "checkpoint.every": 1}
    (file := tmp_path / "job.yaml").write_text(json.dumps(pretraining(prose, init_from=base)))
    run = raykiln.run(file, changes | {"time_limit": "0.001s"}, local=True)
    name = "gpt_neox.layers.0.attention.query_key_value.weight"
    assert run.progress.step == 1
    after = load_file(raykiln.export(run, tmp_path / "export") / "model.safetensors")[name]
    steps = (after - load_file(f"{base}/model.safetensors")[name]).abs().view(4, 3, -1).median(dim=2).values
    torch.testing.assert_close(steps, torch.tensor([[8e-3, 8e-3, 4e-3]] * 4), rtol=0.01, atol=0)


@pytest.mark.parametrize("source", ["gemma2", "config"])
def test_transformers_reproduces_a_pretrained_model(tmp_path, prose, source):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 4}
    if source == "config":
        job = pretraining(prose, config={"model_type": "qwen2", "num_key_value_heads": 2, **sizes})
        changes = {"data.tokenizer": "bpe:300", "optimizer.name": "adam-mini", "train.sharpness_every": 4}
    else:
        job, changes = pretraining(prose, init_from=tiny_base(tmp_path, source)), {"optimizer.name": "muon"}
    run, loaded = raykiln.run(job, changes, local=True), load_job(job, changes)
    corpus = preflight(loaded.kind, loaded.job, 1, Store(tmp_path / "cache")).data[0]
    export, ids = raykiln.export(run, tmp_path / "export"), torch.tensor(corpus.tokens("val").astype("int64"))
    network, tokenizer = AutoModelForCausalLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    windows = [ids[None, start : start + 17] for start in range(0, len(ids) - 1, 16)]
    total = sum(network(each, labels=each).loss.item() * (each.shape[1] - 1) for each in windows)
    assert total / (len(ids) - 1) == pytest.approx(run.result["val_loss"], abs=1e-5)
    text = "The café  finds 12 jugs.\nA red fox"
    assert tokenizer(text).input_ids == corpus.tokenizer().encode(text).ids
    (tmp_path / "text.txt").write_text(text)
    whole = tokenizer(text, return_tensors="pt").input_ids
    for model in (run, export):
        assert raykiln.evaluate(model, tmp_path / "text.txt")["loss"] == pytest.approx(
            network(whole, labels=whole).loss.item(), abs=1e-5
        )
    found = scoring.sharpness(raykiln.load_model(run), ids.numpy(), 16, 1)["sharpness"]
    assert found.keys() == {"emb", "qk", "ffn", "vo", "norm"}
    assert ("sharpness/qk" in run.metrics()) == (source == "config")


@pytest.mark.parametrize("model_type", ["gemma2", "mamba"])
def test_generation_through_a_models_own_cache_is_that_of_transformers(tmp_path, model_type):
    base, banned = tiny_base(tmp_path, model_type), list(range(128, 264))
    ours, prompt = load_origin(Origin.at(base)), AutoTokenizer.from_pretrained(base)("Once upon a", return_tensors="pt")
    theirs = AutoModelForCausalLM.from_pretrained(base).generate(
        prompt.input_ids, max_new_tokens=12, suppress_tokens=banned
    )
    ours.conventions.generation["suppress_tokens"] = banned
    assert ours.generate("Once upon a", max_tokens=12, temperature=0) == bytes(theirs[0, -12:].tolist()).decode()


def test_our_own_models_stay_for_the_configs_that_they_compute(tmp_path, prose):
    def shape(**model):
        loaded = load_job(pretraining(prose, **model))
        return preflight(loaded.kind, loaded.job, 1, Store(tmp_path / "cache")).data[1].shape

    sizes = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    assert not isinstance(shape(init_from=tiny_base(tmp_path, "llama")), AnyShape)
    assert not isinstance(shape(config=sizes), AnyShape)
    assert isinstance(shape(config=sizes | {"attention_bias": True}), AnyShape)
    with pytest.raises(InputError, match=r"model.config: llama has no key 'hiden_size'. Did you mean hidden_size"):
        shape(config=sizes | {"hiden_size": 8})


def test_the_balancing_loss_is_that_of_transformers_for_one_line_and_layer():
    logits = torch.randn(3, 2, 10, 4, generator=torch.Generator().manual_seed(0))
    theirs = [load_balancing_loss_func((line,), 4, 2) for layer in logits for line in layer]
    assert imbalance(tuple(logits.flatten(1, 2)), (2, 10), 2) / 20 == pytest.approx(sum(theirs) / 6)


def test_a_models_own_code_runs_only_if_the_job_asks(tmp_path, prose, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base, mark = Path(tiny_base(tmp_path, "llama")), tmp_path / "ran"
    plain = loss_of(base, pairs(3, 1))
    (base / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Doubling"}}
    (base / "config.json").write_text(json.dumps(config))
    for job in (tuning_job(tmp_path, str(base)), pretraining(prose, init_from=str(base))):
        with pytest.raises(InputError, match=r"model.init_from: .*code of its own.*model.trust_remote_code"):
            raykiln.check(job)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        load_origin(Origin.at(str(base), Allowed(prefix="--")))
    assert not mark.exists()
    job, trusting = tuning_job(tmp_path, str(base)), {"model.trust_remote_code": True}
    assert base / "own.py" in load_job(job, trusting).job.local_files()[str(base)]
    run = raykiln.run(job, trusting, local=True)
    assert not math.isclose(run.result["baselines"]["base"]["val_loss"], plain, abs_tol=0.05)
    export = raykiln.export(run, tmp_path / "export")
    assert raykiln.evaluate(export, tmp_path / "val.jsonl")["loss"] == pytest.approx(run.result["val_loss"], abs=1e-5)
    for built_on in (export, run.dir):
        with pytest.raises(InputError, match="code of its own"):
            raykiln.check(job, {"model.init_from": str(built_on)}, deep=True)


def test_pickled_weights_are_read_only_if_the_job_asks(tmp_path, prose):
    base = Path(tiny_base(tmp_path, "llama"))
    loss, job = loss_of(base, pairs(3, 1)), tuning_job(tmp_path, str(base))
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    for each in (job, pretraining(prose, init_from=str(base))):
        with pytest.raises(InputError, match=r"model.init_from: .*pickled weights.*model.allow_pickle"):
            raykiln.check(each)
        assert raykiln.check(each, ["model.allow_pickle=true"], deep=True).plan["parameters"] > 0
    run = raykiln.run(job, ["model.allow_pickle=true"], local=True)
    assert run.result["baselines"]["base"]["val_loss"] == pytest.approx(loss, abs=1e-5)


def test_missing_or_cut_weights_are_refused_and_not_drawn_at_random(tmp_path):
    base = Path(tiny_base(tmp_path, "mistral"))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"has no model.layers.2"):
        load_origin(Origin.at(str(base)))
    (base / "model.safetensors").write_bytes((base / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged or cut short"):
        raykiln.check(tuning_job(tmp_path, str(base)))


RECOMPUTED = {"train.activation_checkpointing": True}
LAYOUTS = {
    "experts 1": ("experts", {"train.zero": 1}, None),
    "experts 3": ("experts", {"train.zero": 3, "train.micro_batch": 1} | RECOMPUTED, None),
    "experts 2, resumed": ("experts", {"train.zero": 2}, "experts 3"),
    "fused 3": ("fused", {"train.zero": 3}, None),
    "fused 0, resumed": ("fused", {"train.zero": 0}, "fused 3"),
    "lora 2": ("lora", {"train.zero": 2, "train.micro_batch": 1}, None),
    "lora 3, resumed": ("lora", {"train.zero": 3, "train.samples": 1} | RECOMPUTED, "lora 2"),
    "lora 3, bf16": ("lora", {"train.zero": 3, "train.precision": "bf16", "train.samples": 1}, None),
}


@pytest.mark.faults
def test_two_workers_under_every_stage_give_the_losses_of_one(tmp_path, prose):
    jobs = {
        "experts": pretraining(prose, init_from=tiny_base(tmp_path, "qwen3_moe", router_aux_loss_coef=0.5)),
        "fused": tuning_job(tmp_path, tiny_base(tmp_path, "phi3")) | {"lora": None},
        "lora": tuning_job(tmp_path, in_bf16(tiny_base(tmp_path, "gemma2"))),
    }
    jobs["fused"]["optimizer"] |= {"name": "adam-mini", "blockwise": {"emb": 2, "ffn": 2, "vo": 2}}
    folders, cases = {name: RunFolder(Store(tmp_path / name)) for name in LAYOUTS}, []
    for name, (job, changes, earlier) in LAYOUTS.items():
        loaded = load_job(jobs[job], changes)
        data = preflight(loaded.kind, loaded.job, 2, Store(tmp_path / "cache")).data
        cases.append((loaded.job, folders[name], data, folders.get(earlier)))
    on_processes(2, train_in_turn, cases)
    alone = {name: raykiln.run(job, local=True).metrics() for name, job in jobs.items()}
    for name, (job, changes, earlier) in LAYOUTS.items():
        found, tolerance = read_metrics(folders[name].metrics), 5e-2 if "train.precision" in changes else 1e-4
        for metric in ("train/loss", "train/grad_norm", "val/loss"):
            wanted = {step: value for step, value in alone[job][metric] if step > 2 or not earlier}
            assert dict(found[metric]) == pytest.approx(wanted, rel=tolerance), (name, metric)
