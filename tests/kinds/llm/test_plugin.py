"""`llm.plugin` as its users meet it, on a tiny random base."""

import json
import logging
import shutil
from pathlib import Path

import pandas
import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import raykiln
from raykiln import InputError
from raykiln.kinds.llm.base import Base
from raykiln.kinds.llm.plugin import run as running
from raykiln.kinds.llm.plugin.kind import redefines
from raykiln.kinds.llm.toy import write_tiny_base

TRAIN = [(f"{'n' * (n % 4)}{n}{key}", f"it is {key} {key}") for n in range(16) for key in "ab"]
VAL = [("n77a", "it is a a"), ("n77a", "it is a b"), ("8b", "it is b b"), ("nnn91b", "it is b b")]


def table(rows):
    return pandas.DataFrame(rows, columns=["q", "a"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    base = write_tiny_base(folder / "base", initializer_range=0.03)
    # Settings that would change a greedy answer, were they used.
    settings = {"eos_token_id": [256, 258], "do_sample": True, "repetition_penalty": 9.0}
    (folder / "base/generation_config.json").write_text(json.dumps(settings))
    data = {"prompt_field": "q", "completion_field": "a", "template": "{prompt}: {completion}"}
    for key, rows in {"files": TRAIN, "val_files": VAL}.items():
        table(rows).to_csv(folder / f"{key}.csv", index=False)
        data[key] = str(folder / f"{key}.csv")
    train = {"epochs": 12, "batch": 8, "lr": 0.03, "weight_decay": [30, 0]}
    return {"kind": "llm.plugin", "base": base, "data": data, "plugin": {"width": 32}, "train": train}


@pytest.fixture(scope="module")
def storage(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYKILN_HOME", str(Path(job["base"]).with_name("home")))
        patch.setenv("RAYKILN_CACHE", str(Path(job["base"]).with_name("cache")))
        yield Path(job["base"]).with_name("runs")


@pytest.fixture(scope="module")
def run(job, storage):
    return raykiln.run(job, storage=storage, local=True)


@pytest.fixture(scope="module")
def plugin(run, tmp_path_factory):
    model = raykiln.load_model(export := raykiln.export(run, tmp_path_factory.mktemp("export") / "plugin"))
    shutil.rmtree(export)
    return model


def test_it_learns_what_a_bias_cannot_and_keeps_the_better_decay(run):
    losses = {name: each["val_loss"] for name, each in run.result["baselines"].items()}
    assert run.result["val_loss"] + 0.5 < losses["bias"] < losses["base"]
    assert losses["mixture"] <= min(losses["small_alone"], losses["base"]) + 1e-6
    assert all(each.keys() == {"val_loss", "bleu"} for each in run.result["baselines"].values())
    assert run.result["weight_decay"] == 0


def test_a_run_leaves_the_base_that_it_holds_unchanged(job, tmp_path, monkeypatch):
    held, load = [], Base.network
    monkeypatch.setattr(Base, "network", lambda *given, **options: held.append(load(*given, **options)) or held[-1])
    raykiln.run(job, {"train.epochs": 1, "baselines": []}, storage=tmp_path / "runs", local=True)
    published = AutoModelForCausalLM.from_pretrained(job["base"]).state_dict()
    assert held
    assert all(torch.equal(each, published[name]) for network in held for name, each in network.state_dict().items())
    assert held[-1].generation_config.eos_token_id == [256, 258]


def test_transformers_reproduces_the_losses_from_the_unchanged_base(job, run, plugin):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(job["base"]), AutoTokenizer.from_pretrained(job["base"])
    assert {path.name for path in (run.dir / "artifacts/model").glob("**/*.safetensors")} == {"plugin.safetensors"}
    alone, steered = [], []
    for prompt, answer in VAL:
        inputs = tokenizer([f"{prompt}:"], return_tensors="pt")
        ids = torch.tensor([inputs.input_ids[0].tolist() + tokenizer.encode(f" {answer}") + [tokenizer.eos_token_id]])
        logits, processor = base(ids).logits.detach(), plugin.logits_processor(inputs, tokenizer)
        for at in range(inputs.input_ids.shape[1], ids.shape[1]):
            alone.append(-logits[0, at - 1].log_softmax(0)[ids[0, at]].item())
            steered.append(-processor(ids[:, :at], logits[:, at - 1])[0, ids[0, at]].item())
    assert sum(alone) / len(alone) == pytest.approx(run.result["baselines"]["base"]["val_loss"], abs=1e-5)
    assert sum(steered) / len(steered) == pytest.approx(run.result["val_loss"], abs=1e-5)


def test_predict_eval_and_the_report_agree_with_generate_and_sacrebleu(job, run, plugin):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(job["base"]), AutoTokenizer.from_pretrained(job["base"])
    inputs = plugin.encode(prompts := ["n77a", "8b", "nnn91b"])
    options = {"max_new_tokens": 11, "do_sample": False, "repetition_penalty": 1.0}
    out = base.generate(**inputs, logits_processor=[plugin.logits_processor(inputs, tokenizer)], **options)
    texts = [each.strip() for each in tokenizer.decode(out[:, inputs["input_ids"].shape[1] :], True)]
    assert raykiln.predict(plugin, pandas.DataFrame({"q": prompts}))["prediction"].tolist() == texts
    references = [["it is a a", "it is b b", "it is b b"], ["it is a b", None, None]]
    assert run.result["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert run.result["bleu"] > 10
    expected = {"loss": run.result["val_loss"], "bleu": run.result["bleu"]}
    assert raykiln.evaluate(plugin, job["data"]["val_files"]) == pytest.approx(expected, abs=1e-5)
    assert f"Plugin: {texts[0]}" in (run.dir / "artifacts/report.html").read_text()


def test_other_settings_and_seeds_run_the_base_no_more(job, run, storage, monkeypatch):
    monkeypatch.setattr(running, "read_logits", lambda *_: pytest.fail("The base ran again."))
    quick = ["baselines=[]", "bleu.prompts=0"]
    other = raykiln.run(job, [*quick, "seed=5", "train.epochs=1", "plugin.width=8"], storage=storage, local=True)
    assert other.result["still_improving"]
    assert "bleu" not in other.result
    fewer = raykiln.run(job, [*quick, "train.weight_decay=0"], storage=storage, local=True)
    assert fewer.result["val_loss"] == run.result["val_loss"]


def test_another_tokenizer_is_refused(job, plugin):
    tokenizer, inputs = AutoTokenizer.from_pretrained(job["base"]), plugin.encode(["a"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    plugin.logits_processor(inputs, tokenizer)
    values = json.loads(tokenizer.backend_tokenizer.to_str())
    ids = values["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    with pytest.raises(InputError, match=r"another tokenizer: its token \d+, 'a', is \d+ in this one"):
        plugin.logits_processor(inputs, tokenizer.backend_tokenizer.from_str(json.dumps(values)))
    with pytest.raises(InputError, match="input_ids and attention_mask"):
        plugin.logits_processor(inputs["attention_mask"], tokenizer)


def test_a_long_row_is_named_and_a_number_stays_as_it_was_written(plugin, tmp_path, caplog):
    table([("007", "1.10"), ("1" * 600, "2")]).to_csv(path := tmp_path / "in.csv", index=False)
    with pytest.raises(InputError, match=r"in\.csv:3: The prompt has 601 tokens, and the base reads 512"):
        raykiln.predict(plugin, path)
    with caplog.at_level(logging.WARNING):
        scores = raykiln.evaluate(plugin, path, bleu_prompts=0)
    assert scores == plugin.evaluate([table([("007", "1.10")])], bleu_prompts=0)
    assert "1 of the 2 rows have over 512 tokens" in caplog.text


def test_a_plugin_of_conversations_gets_a_plain_prompt_as_a_turn(job, storage, tmp_path):
    def turns(*texts):
        return [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(texts)]

    rows = [{"messages": turns(f"{n}?", "yes", "and?", "no")} for n in range(4)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    chats = job | {"data": {"files": str(path)}, "baselines": [], "train": {"epochs": 1, "weight_decay": 0}}
    run = raykiln.run(chats, storage=storage, local=True)
    [asked] = run.folder.artifacts.read_json("answers.json")
    assert (asked["references"], asked["prompt"].endswith("and?\nassistant\n")) == (["no"], True)
    expected = AutoTokenizer.from_pretrained(job["base"]).apply_chat_template(turns("hi"), add_generation_prompt=True)
    assert raykiln.load_model(run).encode(["hi", turns("hi")])["input_ids"].tolist() == [expected["input_ids"]] * 2


def test_the_cache_is_held_to_its_limit(job, storage, tmp_path):
    letters = "".join(map(chr, range(33, 127))) * 2

    def plan(rows):
        table([(f"p{n}", letters) for n in range(rows)]).to_csv(path := tmp_path / f"{rows}.csv", index=False)
        overrides = {"data.files": str(path), "cache_mib": 1}
        return raykiln.check(job, overrides, deep=True, storage=storage).to_json()

    found, tokens = plan(19), 19 * 190 + 46
    assert found["plan"]["steered_tokens"] == 2**20 // (4 * tokens) - 2 < 94
    assert any("Raise cache_mib" in each for each in found["warnings"])
    with pytest.raises(InputError, match=r"cache_mib: is 1, .* at least 2,"):
        plan(40)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("plugin.width=20", r"plugin.width: 20 .* Try 24"),
        ("train.weight_decay=40", "would erase the weights"),
        ("baselines=[bais]", "bias"),
        ("context=600", "reads at most 512"),
        ("data.prompt_field=mr", "data.prompt_field"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_run(job, storage, change, message):
    with pytest.raises(InputError, match=message):
        raykiln.check(job, [change], deep=True, storage=storage)


def test_a_sweep_ranks_only_what_stays_comparable(job):
    settings = running.PluginJob.model_validate(job)
    keys = ("base", "bleu.prompts", "data.val_files", "data.files", "train.lr", "plugin.vocabulary")
    assert [key for key in keys if redefines(settings, key, "val_loss")] == ["base", "data.val_files"]
    assert [key for key in keys if redefines(settings, key, "bleu")] == ["bleu.prompts", "data.val_files"]
