import numpy as np
import pytest

import raykiln
from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.kinds.llm.data.windows import Mixture, Windows
from raykiln.kinds.llm.pretrain.driver import preflight
from raykiln.kinds.llm.pretrain.task import Validation
from raykiln.storage.store import Store


def test_sources_come_in_their_shares_and_each_shows_every_window_once_per_epoch():
    sources = [Windows(1000 * index + np.arange(4 * count + 1), 4, seed=0) for index, count in enumerate((50, 7, 200))]
    mixture = Mixture(sources, [3, 1, 6])
    starts = mixture.take(0, 25_000)[:, 0]
    assert np.array_equal(mixture.take(12_345, 9)[:, 0], starts[12_345:12_354])
    for batch in (starts // 1000).reshape(-1, 20):
        assert np.abs(np.bincount(batch, minlength=3) - [6, 2, 12]).max() <= 1
    for index, source in enumerate(sources):
        own = starts[starts // 1000 == index]
        epochs = own[: len(own) // source.count * source.count].reshape(-1, source.count)
        assert (np.sort(epochs) == 1000 * index + 4 * np.arange(source.count)).all()


@pytest.fixture
def job(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 500)
    (tmp_path / "b.jsonl").write_text("".join(f'{{"body": "{number}é"}}\n' for number in range(200)))
    mix = {"letters": {"files": str(tmp_path / "a.txt"), "weight": 3}}
    mix["digits"] = {"files": str(tmp_path / "b.jsonl"), "text_field": "body"}
    return {"kind": "llm.pretrain", "data": {"mix": mix, "tokenizer": "chars"}, "model": {"context": 8}}


def test_a_mix_has_one_tokenizer_and_a_validation_loss_for_each_source(job, tmp_path):
    import torch

    from raykiln.engines.gradient.process_groups import World

    checked = load_job(job).job
    corpus = preflight(checked, 1, Store(tmp_path / "cache")).data
    for part in ("train", "val"):
        letters, digits = (corpus.tokenizer().decode(each.tolist()) for each in corpus.tokens_by_source(part).values())
        assert (set(letters), set(digits) - set("0123456789")) == (set("ab"), set("é\n"))

    # A stand-in model that pays 1 for a letter and 0 for anything else.
    ids = torch.tensor([corpus.tokenizer().token_to_id(letter) for letter in "ab"])
    validation = Validation(checked, corpus, {"letters": 3, "digits": 1}, World(0, 1, torch.device("cpu")), rows=4)
    metrics = validation.metrics(lambda inputs, targets: torch.isin(targets, ids).sum())
    assert [metrics[f"val/loss{source}"] for source in ("/letters", "/digits", "")] == [1, 0, 0.75]
    assert (
        preflight(load_job(job, ["data.mix.digits.weight=9"]).job, 1, Store(tmp_path / "cache")).data.store
        == corpus.store
    )


def test_a_mistake_names_its_source(job):
    assert raykiln.check(job).plan["mix"] == {"letters": 0.75, "digits": 0.25}
    with pytest.raises(InputError, match=r"data\.mix\.digits\.files: .*has no field 'text'"):
        raykiln.check(job, ["data.mix.digits.text_field=null"])


def test_no_source_trains_on_anothers_validation_documents(job, tmp_path):
    lines = (tmp_path / "b.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "c.jsonl").write_text("".join(reversed(lines)))
    job["data"]["mix"]["letters"] = {"files": str(tmp_path / "c.jsonl"), "text_field": "body"}
    corpus = preflight(load_job(job).job, 1, Store(tmp_path / "cache")).data
    train, val = (
        {
            line
            for each in corpus.tokens_by_source(part).values()
            for line in corpus.tokenizer().decode(each.tolist()).split()[1:-1]
        }
        for part in ("train", "val")
    )
    assert len(val) > 10 and len(train) > 150 and not train & val
