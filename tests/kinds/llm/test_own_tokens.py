"""A Hugging Face model keeps its special tokens, chat template, generation settings and RoPE, as in `transformers`."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.engines.gradient.trained import weights_in, write_weights
from raykiln.kinds.llm import scoring
from raykiln.kinds.llm.data.settings import DataSettings
from raykiln.kinds.llm.model.transformer import Transformer
from raykiln.kinds.llm.origin import Origin
from raykiln.kinds.llm.pretrain.driver import preflight
from raykiln.kinds.llm.trained import describe_model, load_origin, serve
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store
from support.runs import make_run

CASES = Path(__file__).parents[2] / "fixtures/cases"
PROSE = CASES / "prose.txt"
QUESTION = "<|im_start|>What is the kiln for?<|im_end|><|im_start|>"
MESSAGES = json.loads((CASES / "chat.jsonl").read_text())["messages"]


def load(folder):
    return load_origin(Origin.at(str(folder)))


def edited(tmp_path, name, **files):
    """A copy of a model with keys of its JSON files changed. None removes a key, or a file."""
    folder = shutil.copytree(CASES / name, tmp_path / "edited")
    for stem, changes in files.items():
        path = folder / f"{stem}.json"
        values = (json.loads(path.read_text()) if path.exists() else {}) | (changes or {})
        path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))
        if changes is None:
            path.unlink()
    return folder


def job_of(data=None, **model):
    data = {"files": str(PROSE), "val_fraction": 0.3, **(data or {})}
    return load_job({"kind": "llm.pretrain", "data": data, "model": {"context": 8, **model}}).job


def finished_run(tmp_path, job):
    """With the weights that it starts from."""
    prepared = preflight(job, 1, Store(tmp_path / "cache")).data
    corpus, start = prepared if job.model.init_from else (prepared, None)
    shape = job.shape_from(start.shape) if start else job.model.shape(corpus.vocab)
    run = make_run(tmp_path / "home/runs", job, status="succeeded")
    describe_model(model_folder(run), shape, corpus)
    write_weights(model_folder(run), weights_in(start.store) if start else dict(Transformer(shape).named_parameters()))
    return run.store.root


def their_completion(folder, prompt):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    inputs, ends = tokenizer(prompt, return_tensors="pt"), model.generation_config.eos_token_id
    new = model.generate(**inputs, max_new_tokens=16, tokenizer=tokenizer)[0, inputs.input_ids.shape[1] :].tolist()
    return tokenizer.decode(new[:-1] if new[-1] in (ends if isinstance(ends, list) else [ends]) else new)


def marks(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = [(each.bos_token_id, each.eos_token_id, each.pad_token_id) for each in (tokenizer, model.config)]
    generation = model.generation_config.to_diff_dict()
    generation = {key: value for key, value in generation.items() if not key.startswith(("_", "transformers"))}
    return ids, generation, tokenizer.chat_template, tokenizer("The glaze").input_ids


def test_a_prompt_gets_the_start_token_and_a_text_stops_at_the_end_token():
    assert load(CASES / "bos-model").generate("The glaze", top_k=1) == " is blue."
    assert load(CASES / "chat-model").generate(QUESTION, top_k=1) == "It fires clay."
    assert load(CASES / "chat-model").generate(MESSAGES[0]["content"], top_k=1, chat=True) == "It fires clay."


@pytest.mark.parametrize(
    "files",
    [
        {"generation_config": {"eos_token_id": [0, 16]}},
        {"generation_config": None, "config": {"eos_token_id": [1, 0]}},
        {"generation_config": {"eos_token_id": 0, "repetition_penalty": 50.0}},
        {"generation_config": {"eos_token_id": 0, "no_repeat_ngram_size": 1}},
        {"generation_config": {"min_new_tokens": 9}},
        {"generation_config": {"suppress_tokens": [2], "begin_suppress_tokens": [266], "bad_words_ids": [[289, 16]]}},
        {"generation_config": {"stop_strings": ["fires"]}},
        {"generation_config": {"do_sample": True, "temperature": 9.0, "top_p": 1e-6}},
        {"generation_config": {"do_sample": True, "temperature": 9.0, "min_p": 0.999}},
    ],
    ids=str,
)
def test_generation_follows_the_models_own_settings(tmp_path, files):
    folder = edited(tmp_path, "chat-model", **files)
    greedy = {} if "do_sample" in str(files) else {"temperature": 0}
    assert load(folder).generate(QUESTION, max_tokens=16, **greedy) == their_completion(folder, QUESTION)


def test_eval_begins_each_document_with_the_start_token(tmp_path):
    folder, texts = CASES / "bos-model", ["The glaze is blue.", "The wheel"]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts]))
    first, second = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    ids = torch.tensor([[*first, 2, *second]])
    loss = AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
    scores = scoring.evaluate(load(folder), DataSettings(files=str(tmp_path / "a.json")))
    assert scores["loss"] == pytest.approx(loss, abs=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(loss * (ids.numel() - 1) / math.log(2) / 27, abs=1e-5)


def test_a_tokenizer_that_throws_text_away_gets_no_bits_per_byte(tmp_path):
    folder = edited(tmp_path, "bos-model", tokenizer={"normalizer": {"type": "Lowercase"}})
    (loud := tmp_path / "loud.txt").write_text(PROSE.read_text().upper())
    (quiet := tmp_path / "quiet.txt").write_text(PROSE.read_text().lower())
    for file in (loud, quiet):
        scores = scoring.evaluate(load(folder), DataSettings(files=str(file)))
        corpus = preflight(job_of({"files": str(file)}, init_from=str(folder)), 1, Store(tmp_path / "cache")).data[0]
        assert bool(scores["bits_per_byte"]) == bool(corpus.val_bytes) == (file == quiet)


@pytest.mark.parametrize("through", ["init_from", "tokenizer"])
def test_training_reads_documents_and_chats_as_the_models_tokenizer_does(tmp_path, through):
    def train_ids(name, rows):
        (tmp_path / "a.json").write_text(json.dumps([{"text": row} for row in rows]))
        data = {"files": str(tmp_path / "a.json"), "val_files": str(PROSE), "val_fraction": None}
        folder = {through: str(CASES / name)}
        job = job_of(data, **folder) if through == "init_from" else job_of(data | folder)
        prepared = preflight(job, 1, Store(tmp_path / "cache")).data
        return (prepared[0] if through == "init_from" else prepared).tokens("train").tolist()

    texts, chat, bos = (
        ["One kiln", "Two jugs"],
        *map(AutoTokenizer.from_pretrained, (CASES / "chat-model", CASES / "bos-model")),
    )
    for name, tokenizer in {"chat-model": chat, "bos-model": bos}.items():
        first, second = tokenizer(texts).input_ids
        assert train_ids(name, texts) == [*first, tokenizer.eos_token_id, *second]
    assert train_ids("chat-model", [MESSAGES] * 2) == chat.apply_chat_template(MESSAGES)["input_ids"] * 2


OLDER_LAYOUT = {
    "tokenizer_config": {"bos_token": None, "eos_token": None},
    "special_tokens_map": {
        "eos_token": {"content": "<|im_end|>"},
        "bos_token": "<|im_start|>",
        "pad_token": "<|endoftext|>",
    },
    "generation_config": {"eos_token_id": [2, 0], "do_sample": True, "temperature": 0.1, "top_p": 0.9},
}


@pytest.mark.parametrize(
    ("name", "files", "prompt", "answer"),
    [
        ("chat-model", {}, QUESTION, "It fires clay."),
        ("chat-model", OLDER_LAYOUT, QUESTION, "It fires clay."),
        ("bos-model", {}, "The glaze", " is blue."),
    ],
    ids=["chat", "older", "bos"],
)
def test_all_of_it_lasts_through_runs_exports_and_the_registry(tmp_path, name, files, prompt, answer):
    source = edited(tmp_path, name, **files)
    run = finished_run(tmp_path, job_of(init_from=str(source)))
    first = raykiln.export(finished_run(tmp_path, job_of(init_from=str(run))), tmp_path / "first")
    second = raykiln.export(finished_run(tmp_path, job_of(init_from=str(first))), tmp_path / "second")
    assert marks(first) == marks(second) == marks(source)
    assert their_completion(second, prompt) == raykiln.load_model(second).generate(prompt, top_k=1) == answer
    shutil.rmtree(source)
    served = serve(raykiln.load_model(run))
    assert served.params["temperature"] == (0.1 if files else 0.8)
    assert served.predict({"prompt": [prompt]}, **served.params | {"top_k": 1}) == [answer]


def test_a_tokenizer_brings_them_to_a_new_model_and_its_files_travel_with_the_job(tmp_path):
    source = CASES / "chat-model"
    job = job_of({"tokenizer": str(source)}, layers=1, width=8)
    assert marks(raykiln.export(finished_run(tmp_path, job), tmp_path / "out")) == marks(source)
    for each in (job, job_of(init_from=str(source))):
        sent = {path.name for paths in each.local_files().values() for path in paths}
        assert {"chat_template.jinja", "tokenizer_config.json", "generation_config.json"} <= sent


def test_llama_3s_rope_gives_the_loss_of_transformers():
    scores = scoring.evaluate(load(CASES / "rope-llama3-model"), DataSettings(files=str(PROSE)))
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(2.74155, abs=1e-4), 58)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "llama3", **LLAMA3},
        {"type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        {"rope_type": "yarn", "factor": 4.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 8},
    ],
    ids=lambda rule: next(iter(rule.values())),
)
def test_scaled_rope_gives_their_logits_and_lasts_through_an_export(tmp_path, spelling, rule):
    config = {"rope_parameters": None, "rope_theta": 5000.0, spelling: rule}
    source, ids = edited(tmp_path, "rope-llama3-model", config=config), torch.arange(200)[None]
    run = finished_run(tmp_path, job_of(init_from=str(source)))
    expected, exported = (
        AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        for folder in (source, raykiln.export(run, tmp_path / "out"))
    )
    for logits in (exported, load(source).model(ids), raykiln.load_model(run).model(ids)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"sliding_window": 8},
        {"hidden_act": "gelu"},
    ],
)
def test_a_key_that_we_do_not_compute_is_left_to_transformers(tmp_path, config):
    folder, ids = edited(tmp_path, "bos-model", config=config), torch.arange(20)[None]
    assert Origin.at(str(folder)).shape is None
    torch.testing.assert_close(load(folder).model(ids), AutoModelForCausalLM.from_pretrained(folder)(ids).logits)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "cannot be loaded.*long_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "config.json sets quantization_config"),
        ({"is_causal": False}, "lets a token see those after it"),
        ({"eos_token_id": "</s>"}, "config.json .*eos_token_id"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused(tmp_path, config, words):
    with pytest.raises(InputError, match=words):
        load(edited(tmp_path, "bos-model", config=config))


def test_stale_weights_are_passed_over_and_a_head_that_cannot_be_tied_is_refused(tmp_path):
    folder = edited(tmp_path, "bos-model")
    weights = {name: each.clone() for name, each in weights_in(Store(folder)).items()}
    write_weights(Store(tmp_path), {name: 0 * each for name, each in weights.items()})
    (tmp_path / "model.safetensors").rename(folder / "model_old.safetensors")
    assert load(folder).generate("The glaze", top_k=1) == " is blue."
    write_weights(Store(folder), weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]})
    with pytest.raises(InputError, match="tie_word_embeddings"):
        load(folder)
