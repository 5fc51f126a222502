"""The mathematics of `llm.plugin` and its decoding, against whole-vocabulary sums and plain loops."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from raykiln import InputError
from raykiln.kinds.llm.plugin.base_pass import BasePass, batches_of, read_logits
from raykiln.kinds.llm.plugin.bleu import Question, bleu
from raykiln.kinds.llm.plugin.candidates import mixture
from raykiln.kinds.llm.plugin.decoding import Decoder, left_padded
from raykiln.kinds.llm.plugin.network import Bias
from raykiln.kinds.llm.plugin.processor import PluginProcessor
from raykiln.kinds.llm.plugin.settings import Shape, Training
from raykiln.kinds.llm.plugin.steering import Steering, Unaided, new_transformer
from raykiln.kinds.llm.plugin.training import Dataset, Trained, train
from raykiln.kinds.llm.plugin.vocabulary import Row, Vocabulary, unigram

SIZE, END, CPU = 40, 39, torch.device("cpu")
PROMPTS = [[5, 9, 2, 30, 7, 7, 11], [3], [8, 0, 21]]
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
ARCHITECTURES = {
    "gpt2": {"n_head": 4, "n_positions": 24},
    "qwen3": HEADS,
    "gemma2": HEADS | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "gemma3_text": HEADS | {"sliding_window": 4},
    "phi3": HEADS,
    "gpt_neox": {"num_attention_heads": 2, "intermediate_size": 32},
    "mixtral": HEADS | {"num_local_experts": 4},
    "mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32, "intermediate_size": 32},  # It takes no attention mask.
}


def tiny(model_type="gpt2"):
    ids = {"vocab_size": SIZE, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2} | ARCHITECTURES[model_type]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **ids, **sizes)).eval()


@pytest.fixture(scope="module")
def base():
    return tiny()


def random_rows(count, highest, seed):
    draw = np.random.default_rng(seed)
    lengths = draw.integers(5, 16, count)
    return [Row.of(draw.integers(0, highest, each), np.arange(each) >= draw.integers(1, 4)) for each in lengths]


TRAIN = random_rows(8, 20, seed=0)
ROWS = [*random_rows(5, SIZE, seed=1), Row.of([1, 2, 33, 4, 5, 6], [0, 1, 1, 0, 0, 1])]
VOCABULARY = Vocabulary.of(TRAIN, 15, 12)


def steering_of(weight=None, *, trained=True):
    torch.manual_seed(1)
    small = new_transformer(VOCABULARY, Shape(width=16, layers=2))
    for each in small.parameters() if trained else ():
        torch.nn.init.normal_(each, std=0.5)
    unaided = None if weight is None else Unaided(unigram(TRAIN, SIZE), weight)
    return Steering(small, VOCABULARY, SIZE, unaided).eval().requires_grad_(False)


@torch.no_grad()
def by_hand(base, steering, ids, weight=None):
    """The probability of every token after one unpadded row."""

    def class_of(token, tokens):
        return list(tokens).index(token) if token in tokens else len(tokens)

    b = base(torch.tensor([ids])).logits[0, -1].double().softmax(0)
    read = torch.tensor([[class_of(each, VOCABULARY.read) for each in ids]])
    logits = steering.small(read, torch.tensor([len(ids) - 1]))[0].double()
    r = torch.stack([logits[class_of(token, VOCABULARY.steered)] for token in range(SIZE)]).softmax(0)
    if weight is None:
        return b * r / (b * r).sum()
    r = r * torch.tensor(unigram(TRAIN, SIZE)).exp()
    return weight * r / r.sum() + (1 - weight) * b


def greedy_by_hand(base, steering, prompt, tokens, weight=None):
    ids = list(prompt)
    while len(ids) < len(prompt) + tokens and (new := by_hand(base, steering, ids, weight).argmax().item()) != END:
        ids.append(new)
    return ids[len(prompt) :]


def test_the_two_distributions_multiply():
    vocabulary, small = Vocabulary(np.array([0]), np.array([0, 1])), Bias(3)
    small.logits.data = torch.tensor([0.1, 0.6, 0.3]).log()
    found = Steering(small, vocabulary, 3).next_token(
        torch.tensor([[0]]), torch.tensor([0]), torch.tensor([[0.5, 0.3, 0.2]]).log()
    )
    assert found.exp()[0].tolist() == pytest.approx([5 / 29, 18 / 29, 6 / 29])


def test_an_untrained_plugin_is_the_base(base):
    steering, row = steering_of(trained=False), ROWS[0]
    labels = torch.tensor(np.where(np.isin(np.arange(len(row.ids)), row.places), row.ids, -100))
    expected = base(torch.tensor(row.ids)[None], labels=labels[None]).loss.item()
    found = steering.scored_tokens([row], read_logits(base, [row], VOCABULARY.steered))
    assert -found.mean().item() == pytest.approx(expected, abs=1e-5)
    assert Decoder(base, [END]).answers(steering, PROMPTS, 8) == Decoder(base, [END]).answers(None, PROMPTS, 8)


@pytest.mark.parametrize("weight", [None, 1.0, 0.3], ids=["plugin", "small alone", "mixture"])
def test_the_cached_loss_and_the_answers_are_those_of_the_whole_vocabulary(base, weight):
    steering = steering_of(weight)
    assert not np.isin(np.concatenate([row.targets for row in ROWS]), VOCABULARY.steered).all()
    expected = [
        by_hand(base, steering, row.ids[:at].tolist(), weight)[row.ids[at]].log().item()
        for row in ROWS
        for at in row.places
    ]
    found = steering.scored_tokens(ROWS, read_logits(base, ROWS, VOCABULARY.steered))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)
    answers = [greedy_by_hand(base, steering, each, 6, weight) for each in PROMPTS]
    assert Decoder(base, [END]).answers(steering, PROMPTS, 6) == answers


def test_a_token_that_the_base_rules_out_keeps_its_true_loss():
    steering = Steering(Bias(3), Vocabulary(np.array([0]), np.array([0, 1])), 4)
    cached = np.array([[0, -60, -50, -50.5]], np.float32)
    assert steering.scored_tokens([Row.of([0, 3], [0, 1])], cached).item() == pytest.approx(-50.5)


def test_the_pass_is_put_back_in_the_order_of_the_rows(base):
    rows = random_rows(150, SIZE, seed=2)
    batches = list(batches_of(rows))
    assert len(batches) > 1
    found = [read_logits(base, [rows[index] for index in each], VOCABULARY.steered) for each in batches]
    whole = BasePass.gather(rows, batches, found)
    np.testing.assert_allclose(whole.log_probs, read_logits(base, rows, VOCABULARY.steered), atol=1e-5)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_any_architecture_gives_in_a_padded_batch_what_its_rows_give_singly(model_type):
    base, steering, row = tiny(model_type), steering_of(), ROWS[-1]
    answers = [greedy_by_hand(base, steering, each, 4) for each in PROMPTS]
    assert Decoder(base, [END]).answers(steering, PROMPTS, 4) == answers
    expected = [by_hand(base, steering, row.ids[:at].tolist())[row.ids[at]].log().item() for at in row.places]
    found = steering.scored_tokens(ROWS, read_logits(base, ROWS, VOCABULARY.steered))
    assert found[-len(expected) :].tolist() == pytest.approx(expected, abs=1e-4)


def test_an_answer_ends_with_the_context_whatever_else_is_in_its_batch(base):
    answers = Decoder(base, []).answers(steering_of(), [[4] * 21, [3]], 10)
    assert [len(each) for each in answers] == [3, 10]


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 0}], ids=str)
def test_generate_scores_each_token_as_teacher_forcing_does(base, search):
    steering, inputs, copies = steering_of(), left_padded(PROMPTS, CPU), 2 if search else 1
    options = {"max_new_tokens": 4, "num_return_sequences": copies, "pad_token_id": 0} | search
    processors = [PluginProcessor(steering, **inputs)]
    out = base.generate(
        **inputs, **options, logits_processor=processors, output_scores=True, return_dict_in_generate=True
    )
    scores = base.compute_transition_scores(out.sequences, out.scores, out.get("beam_indices"))
    for index, new in enumerate(out.sequences[:, -4:].tolist()):
        prompt = PROMPTS[index // copies]
        expected = [by_hand(base, steering, prompt + new[:at])[new[at]].log().item() for at in range(4)]
        assert scores[index].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("size", [SIZE - 3, SIZE + 8])
def test_a_base_may_pad_its_vocabulary_otherwise(size):
    inputs, steering = left_padded([[1, size - 1]], CPU), steering_of()
    found = PluginProcessor(steering, **inputs)(inputs["input_ids"], torch.zeros(1, size))[0]
    usual = PluginProcessor(steering, **(same := left_padded([[1, 30]], CPU)))(same["input_ids"], torch.zeros(1, SIZE))
    assert found.exp().sum().item() == pytest.approx(1)
    assert (found[:30] - found[-1]).tolist() == pytest.approx((usual[0, :30] - usual[0, -1]).tolist(), abs=1e-5)


def test_a_processor_refuses_other_prompts_and_padding_on_the_right():
    inputs = left_padded(PROMPTS, CPU)
    processor = PluginProcessor(steering_of(), **inputs)
    for other in (inputs["input_ids"].flip(0), inputs["input_ids"][:2], inputs["input_ids"][:, :3]):
        with pytest.raises(InputError, match="made for other prompts"):
            processor(other, torch.zeros(len(other), SIZE))
    with pytest.raises(InputError, match="padding_side='left'"):
        PluginProcessor(steering_of(), inputs["input_ids"].flip(1), inputs["attention_mask"].flip(1))


def three_tokens(train, val):
    """Rows of these answers, under a base that always says (0.5, 0.3, 0.2)."""
    rows = [Row.of([0, *each], [0] + [1] * len(each)) for each in (*train, *val)]
    said = np.log(np.array([0.5, 0.3, 0.2], np.float32))
    lines = np.array([[*said, said[token]] for row in rows for token in row.targets])
    starts = np.cumsum([0, *(len(row.places) for row in rows)])
    return Dataset(rows, BasePass(lines, starts), len(train)), Vocabulary(np.array([0]), np.array([0, 1]))


def test_the_bias_reaches_the_entropy_of_the_tokens_whatever_the_lengths_of_the_rows():
    answers = [[0], [1] * 6, [2, 2, 2]]
    data, vocabulary = three_tokens(answers, answers)
    trained = train(Steering(Bias(3), vocabulary, 3), data, Training(epochs=120, patience=30, lr=0.1), 0)
    assert trained.val_loss == pytest.approx(-sum(each * math.log(each) for each in (0.1, 0.6, 0.3)), abs=1e-3)


def test_training_stops_early_and_keeps_the_best_epoch():
    data, vocabulary = three_tokens([[1]] * 4, [[1, 1, 0, 2]])
    trained = train(Steering(Bias(3), vocabulary, 3), data, Training(epochs=200, patience=2, lr=0.1), 0)
    assert 0 < trained.best_epoch == len(trained.curve) - 3 < 100
    assert -data.log_probs(trained.steering, data.val).mean().item() == pytest.approx(trained.val_loss)
    assert trained.val_loss == min(loss for *_, loss in trained.curve)


def test_the_mixture_finds_the_weight_that_made_the_data():
    small, made = np.array([0.1, 0.1, 0.8]), [0] * 10 + [1] * 7 + [2] * 33  # 3/4 of that, and 1/4 of the base
    data, vocabulary = three_tokens([made], [made + [0] * 10 + [1] * 8 + [2] * 32])
    alone = Steering(Bias(3), vocabulary, 3, Unaided(np.log(small, dtype=np.float32), 1.0))
    found = mixture(Trained(alone, 0, math.inf, 0, []), data, Training(epochs=2))
    assert found.steering.weight == 0.75
    assert found.val_loss == pytest.approx(-sum(each * math.log(each) for each in (0.2, 0.15, 0.65)), abs=1e-5)


def test_bleu_takes_every_reference_of_a_prompt():
    questions = [Question((1,), ["a b c d e", "x y"]), Question((2,), ["p q r s"])]
    # Of 9, 7, 5 and 3 n-grams, the second reference adds one word.
    expected = 100 * (9 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    assert bleu(["a b c d x", "p q r s"], questions, "13a") == pytest.approx(expected)
    assert bleu(["yes"], [Question((1,), ["yes"])], "13a") == pytest.approx(100)
