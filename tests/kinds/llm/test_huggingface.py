"""Models go to `transformers` and come back from it."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

import raykiln
from raykiln.checks.job import load_job
from raykiln.engines.gradient.trained import write_weights
from raykiln.errors import InputError, ServiceError
from raykiln.kinds.llm import scoring
from raykiln.kinds.llm.data.build import prepare_corpus
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.pretrain.driver import preflight
from raykiln.kinds.llm.trained import describe_model, load_origin
from raykiln.runs.folder import RunFolder
from raykiln.runs.journal import read_metrics
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from support.distributed import on_processes, train_all
from support.pretraining import silent_task, tiny_job
from support.runs import make_run

TEXT = "The café  finds 12 jugs.\nA red fox"
GPT2 = {"model.family": "gpt2", "model.kv_heads": None}
MODELS = {
    "llama": {"data.tokenizer": "bpe:300", "model.rope_base": 500, "model.pad_vocab": 64},
    "llama-tied": {"model.tie_embeddings": True},
    "gpt2": GPT2 | {"data.tokenizer": "bytes"},
    "gpt2-biased-untied": GPT2 | {"data.tokenizer": "bpe:300", "model.bias": True, "model.tie_embeddings": False},
}


def finished_run(tmp_path, prose, changes):
    """With weights far from a fresh model's, so that a misplaced one shows."""
    job = load_job(tiny_job(prose), changes).job
    corpus = prepare_corpus(job.data, Store(tmp_path))
    folder, model = (
        make_run(tmp_path / "home/runs", job, status="succeeded"),
        Transformer(job.model.shape(corpus.vocab)),
    )
    torch.manual_seed(0)
    describe_model(model_folder(folder), model.shape, corpus)
    write_weights(
        model_folder(folder), {name: each + 0.2 * torch.randn_like(each) for name, each in model.named_parameters()}
    )
    return folder.store.root


@pytest.mark.parametrize("name", MODELS)
def test_an_export_loads_in_transformers_with_our_logits_and_tokens_and_comes_back(tmp_path, prose, name):
    run = finished_run(tmp_path, prose, MODELS[name])
    ours, folder = raykiln.load_model(run), raykiln.export(run, tmp_path / "export")
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(folder), TEXT[:30]
    inputs = tokenizer(text[:20], return_tensors="pt")
    assert not any(found.values())
    assert tokenizer(text).input_ids == ours.tokenizer.encode(text).ids
    assert tokenizer.decode(tokenizer(text).input_ids) == text
    torch.testing.assert_close(theirs(**inputs).logits, ours.model(inputs.input_ids), atol=1e-4, rtol=0)
    greedy = theirs.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:]
    assert tokenizer.decode(greedy).strip("\ufffd") == ours.generate(text[:20], max_tokens=1, temperature=0)

    # As `transformers` itself saves it, in several files.
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="50KB")
    for back in (raykiln.load_model(folder), load_origin(Origin.at(str(tmp_path / "theirs")))):
        # Their GPT-2 always has biases.
        assert back.model.shape == replace(ours.model.shape, bias=ours.model.shape.family == "gpt2")
        torch.testing.assert_close(back.model(inputs.input_ids), ours.model(inputs.input_ids), atol=1e-5, rtol=0)


def test_eval_scores_every_token_once_and_sharpness_names_five_blocks(tmp_path, prose, cli):
    run = finished_run(tmp_path, prose, MODELS["llama"] | {"name": "my résumé"})
    cli = cli.in_process()
    (tmp_path / "my résumé").mkdir()  # A folder of the run's name, which is no model.
    (tmp_path / "a.txt").write_text(TEXT * 400)
    trained = raykiln.load_model(run)
    ids = torch.tensor(trained.tokenizer.encode(TEXT * 400).ids)
    windows = [ids[start : start + 33] for start in range(0, len(ids) - 1, 32)]
    nats = sum(
        torch.nn.functional.cross_entropy(trained.model(each[None, :-1])[0], each[1:], reduction="sum")
        for each in windows
    )
    scores = cli.json("llm", "eval", "my résumé", "a.txt")
    assert scores["loss"] == pytest.approx(nats.item() / (len(ids) - 1), rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(nats.item() / math.log(2) / len((TEXT * 400).encode()), rel=1e-3)
    assert sorted(cli.json("llm", "sharpness", run.name)["order"]) == ["emb", "ffn", "norm", "qk", "vo"]
    assert cli.json("llm", "sharpness", run.name, "a.txt", "--probes", 2)["tokens"] == 2048
    (cli.cwd / "a.csv").write_text("text\nThe fox, the jug.\n")
    assert "correct --delimiter or --quotes" in cli("llm", "eval", run.name, "a.csv", code=2).stderr
    assert cli.json("llm", "eval", run.name, "a.csv", "--delimiter", ";")["bytes"] == len("The fox, the jug.")
    assert "No run 'typo'" in cli("llm", "eval", "typo", "a.txt", code=2).stderr
    (cli.cwd / "b.jsonl").write_text('{"body": "words"}\n')
    refusal = cli("llm", "eval", run.name, "b.jsonl", code=2).stderr
    assert "Set --text-field. Choose from: body." in refusal
    assert "data." not in refusal
    assert "job file" not in cli("llm", "eval", run.name, "a.txt", "none.txt", code=2).stderr
    (cli.cwd / "c.txt").write_bytes((TEXT * 400).encode("cp500"))
    assert "Set --encoding to" in cli("llm", "eval", run.name, "c.txt", code=2).stderr
    assert "Common ones" in cli("llm", "eval", run.name, "c.txt", "--encoding", "none", code=2).stderr
    assert cli.json("llm", "eval", run.name, "c.txt", "--encoding", "cp500") == scores


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, "of type 'bert'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scales RoPE.*factor is None"),
        ({"hidden_size": None}, "damaged or incomplete"),
        ({"num_hidden_layers": "2"}, "sets num_hidden_layers to '2'"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(tmp_path, prose, change, words):
    folder = raykiln.export(finished_run(tmp_path, prose, {}), tmp_path / "export")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=rf"model.init_from: .*{words}"):
        preflight(continuing(prose, folder), 1, Store(tmp_path))


def continuing(text, source, **train):
    model, train = {"init_from": str(source), "context": 32}, {"steps": 1, "batch": 2, "precision": "fp32", **train}
    data = {"files": str(text), "val_fraction": 0.01}
    return load_job(
        {"kind": "llm.pretrain", "data": data, "model": model, "train": train, "optimizer": {"lr": 1e-9}}
    ).job


def validation_losses(tmp_path, jobs):
    """After one step too small to change anything."""
    prepared = [preflight(job, 1, Store(tmp_path / "cache")).data for job in jobs]
    folders = [RunFolder(Store(tmp_path / f"continued-{index}")) for index in range(len(jobs))]
    cases = [(job, folder, data, None) for job, folder, data in zip(jobs, folders, prepared, strict=True)]
    assert on_processes(1, train_all, silent_task, cases) == [[None] * len(jobs)]
    return [read_metrics(folder.metrics)["val/loss"][0][1] for folder in folders], prepared[0][0]


def loss_in_transformers(source, corpus):
    model, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(source),
        torch.tensor(corpus.tokens("val").astype("int64")),
    )
    windows = [ids[None, start : start + 33] for start in range(0, len(ids) - 1, 32)]
    with torch.no_grad():
        return sum(
            model(each[:, :-1]).logits.log_softmax(-1).gather(2, each[:, 1:, None]).sum().item() for each in windows
        ) / (1 - len(ids))


def test_training_continues_from_a_run_and_from_a_folder(tmp_path, prose):
    run = finished_run(tmp_path, prose, MODELS["llama"])
    folder = raykiln.export(run, tmp_path / "export")
    losses, corpus = validation_losses(tmp_path, [continuing(prose, run.name), continuing(prose, folder, zero=3)])
    assert losses == pytest.approx([loss_in_transformers(folder, corpus)] * 2, abs=1e-4)
    with pytest.raises(InputError, match="is not the tokenizer of"):
        preflight(load_job(continuing(prose, folder).values(), ["data.tokenizer=bytes"]).job, 1, Store(tmp_path))


@pytest.mark.faults
def test_training_continues_from_distilgpt2(tmp_path, prose):
    source = "distilbert/distilgpt2"
    try:
        origin = Origin.at(source)
    except ServiceError as error:  # The hub did not answer. If it refuses, or the model is misread, the test fails.
        pytest.skip(f"needs the hub: {error}")
    [loss], corpus = validation_losses(tmp_path, [continuing(prose, source)])
    assert loss == pytest.approx(loss_in_transformers(origin.files.root, corpus), abs=1e-3)
    (tmp_path / "english.txt").write_text("The weather was fine, so we went for a walk in the park after lunch.")
    assert (
        scoring.evaluate(load_origin(origin), DataSettings(files=[str(tmp_path / "english.txt")]))["bits_per_byte"]
        < 1.5
    )
