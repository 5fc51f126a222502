"""ParallelComp's joined caches and eviction, against single passes of `transformers`."""

import itertools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from raykiln.errors import InputError
from raykiln.kinds.llm.long_context.architecture import require_joinable, usable_positions
from raykiln.kinds.llm.long_context.cache import Memory, evict, join
from raykiln.kinds.llm.long_context.reader import Reader
from raykiln.kinds.llm.long_context.settings import Eviction
from raykiln.kinds.llm.toy import write_tiny_base

WINDOW, SLIDE = 64, 12
MIXED = {"sliding_window": SLIDE, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "gpt2": {},
    "llama": {},
    "qwen3_moe": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "gemma3_text": MIXED,
    "mistral": {"sliding_window": SLIDE},
}
HEAD, QUERY = [1, 2], list(range(200, 211))
CHUNKS = [list(range(10, 30)), list(range(50, 69)), list(range(90, 110))]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    made = {}

    def reader(name):
        if name not in made:
            sizes = {"max_position_embeddings": WINDOW, **ARCHITECTURES[name]}
            folder = write_tiny_base(tmp_path_factory.mktemp(name), name, **sizes)
            made[name] = Reader(AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False))
        return made[name]

    return reader


def joined(reader, chunks, **eviction):
    memories = (reader.encode(HEAD + chunk) for chunk in chunks)
    skips = [0] + [len(HEAD)] * (len(chunks) - 1)
    return join(
        [
            reader.evicted(each, QUERY, Eviction(**eviction), WINDOW, skip)
            for each, skip in zip(memories, skips, strict=True)
        ]
    )


def query_logits(reader, memory):
    return reader.read(memory, QUERY, len(QUERY))[0]


def one_pass(network, chunks, query):
    """With repeated positions, and a block mask in which only the query sees every chunk."""
    start = len(HEAD) + max(map(len, chunks))
    entries = [(token, position, "head") for position, token in enumerate(HEAD)]
    for number, chunk in enumerate(chunks):
        entries += [(token, len(HEAD) + index, number) for index, token in enumerate(chunk)]
    entries += [(token, start + index, "query") for index, token in enumerate(query)]

    def mask(reach):
        hidden = torch.full((len(entries), len(entries)), -1e30)
        for (row, (_, at, part)), (column, (_, other_at, other)) in itertools.product(enumerate(entries), repeat=2):
            if column <= row and at - other_at < reach and (part == "query" or other in (part, "head")):
                hidden[row, column] = 0
        return hidden[None, None]

    masks = {
        "gemma3_text": lambda: {"full_attention": mask(WINDOW), "sliding_attention": mask(SLIDE)},
        "mistral": lambda: mask(SLIDE),
    }.get(network.config.model_type, lambda: mask(WINDOW))()
    tokens, positions = (torch.tensor([[each[index] for each in entries]]) for index in (0, 1))
    return network(tokens, position_ids=positions, attention_mask=masks, use_cache=False).logits[0, -len(query) :]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_chunk_equals_an_ordinary_pass(readers, name):
    reader = readers(name)
    expected = reader.network(torch.tensor([HEAD + CHUNKS[0] + QUERY])).logits[0, -len(QUERY) :]
    torch.testing.assert_close(query_logits(reader, joined(reader, CHUNKS[:1])), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_joined_chunks_equal_one_pass_with_repeated_positions_in_any_order(readers, name):
    reader = readers(name)
    expected = one_pass(reader.network, CHUNKS, QUERY)
    assert len(joined(reader, CHUNKS)) + len(QUERY) > WINDOW
    for chunks in (CHUNKS, CHUNKS[::-1], [CHUNKS[1], CHUNKS[2], CHUNKS[0]]):
        torch.testing.assert_close(query_logits(reader, joined(reader, chunks)), expected, atol=2e-4, rtol=0)
    assert (query_logits(reader, joined(reader, CHUNKS[1:])) - expected).abs().max() > 1e-2


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_greedy_decoding_equals_generate_on_the_joined_cache(readers, name):
    memory = joined(reader := readers(name), CHUNKS)
    expected = reader.network.generate(
        torch.tensor([QUERY]),
        cache=DynamicCache(memory.layers),
        attention_mask=torch.ones(1, len(memory) + len(QUERY), dtype=torch.long),
        position_ids=torch.arange(len(QUERY))[None] + len(HEAD) + 20,
        max_new_tokens=6,
        do_sample=False,
        eos_token_id=None,
    )
    assert reader.generate(memory, QUERY, 6, lambda tokens: False) == expected[0, len(QUERY) :].tolist()


def test_a_sliding_window_moves_on_by_position_while_decoding(readers):
    reader = readers("gemma3_text")
    found = reader.generate(joined(reader, CHUNKS), QUERY[:3], 12, lambda tokens: False)
    assert found == one_pass(reader.network, CHUNKS, QUERY[:3] + found[:-1])[2:].argmax(-1).tolist()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_capacity_changes_nothing_at_the_chunks_length_and_is_exact_below_it(readers, name):
    reader = readers(name)
    whole = joined(reader, CHUNKS)
    assert torch.equal(query_logits(reader, joined(reader, CHUNKS, capacity=22)), query_logits(reader, whole))
    small = joined(reader, CHUNKS, capacity=5)
    heads = whole.layers[0][0].shape[1]
    assert {tuple(each.shape[1:3]) for layer in small.layers for each in layer} == {(heads, 15)}
    assert small.next_position == whole.next_position == 22
    assert query_logits(reader, small).isfinite().all()


def test_each_head_keeps_what_the_last_eight_tokens_of_the_query_attend_to(readers):
    reader, capacity = readers("llama"), 9
    whole, kept = reader.encode(HEAD + CHUNKS[0]), joined(reader, CHUNKS[:1], capacity=capacity)
    eager = AutoModelForCausalLM.from_pretrained(reader.network.name_or_path, attn_implementation="eager")
    attention = eager(torch.tensor([HEAD + CHUNKS[0] + QUERY]), output_attentions=True).attentions
    for layer, head in itertools.product(range(2), range(2)):
        paid = attention[layer][0, 2 * head : 2 * head + 2, -8:, :22].sum(dim=(0, 1)).tolist()
        pooled = [max(paid[max(index - 3, 0) : index + 4]) for index in range(22)]
        best = sorted(sorted(range(22), key=lambda index: -pooled[index])[:capacity])
        for found, all_of_them in zip(kept.layers[layer], whole.layers[layer], strict=True):
            assert torch.equal(found[0, head], all_of_them[0, head, best])


@pytest.mark.parametrize(
    ("outliers", "dropped"), [("sink", {0, 99}), ("middle", {100}), ("recent", {299}), ("all", {0, 99, 100, 299})]
)
def test_outliers_leave_their_region_and_layers_and_the_lengths_stay_equal(outliers, dropped):
    numbered = torch.arange(300.0).expand(1, 2, 300)[..., None]
    memory, attention = Memory([(numbered, numbered)] * 2, torch.arange(300), 300), torch.full((2, 8, 300), 1e-3)
    attention[0, -1, [0, 99, 100, 299]] = 0.15
    attention[0, 0, 150] = 0.9  # Only the last token of the query makes an outlier.
    attention[:, :, 200:220] = 0
    after = evict(memory, [attention] * 2, Eviction(outliers=outliers, layers=[1, 1]), [False, False])
    gone = [[set(range(300)) - set(head.flatten().tolist()) for head in keys[0]] for keys, _ in after.layers]
    assert gone[1][0] == dropped
    for others in (*gone[0], gone[1][1]):
        assert len(others) == len(dropped)
        assert others <= set(range(203, 217))


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("mamba", {}, "cannot be joined"),
        ("qwen3_next", {}, "linear_attention layers"),
        ("bloom", {}, "positions"),
        ("falcon", {"alibi": True}, "positions"),
        ("gpt_neo", {}, "positions"),
    ],
)
def test_a_base_whose_caches_cannot_be_joined_is_refused(name, config, cause):
    with pytest.raises(InputError, match=f"{name} model, which .*{cause}.* Use a base"):
        require_joinable(AutoConfig.for_model(name, **config))


@pytest.mark.parametrize(("name", "cause"), [("bloom", "put in another order"), ("openai-gpt", "does not cache")])
def test_a_network_that_ignores_positions_or_its_cache_is_refused_whatever_its_config_says(tmp_path, name, cause):
    network = AutoModelForCausalLM.from_pretrained(write_tiny_base(tmp_path, name, initializer_range=0.3))
    with pytest.raises(InputError, match=cause):
        Reader(network)


def test_longrope_is_used_within_its_original_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = AutoConfig.for_model("phi3", max_position_embeddings=131072, rope_parameters=rope)
    assert usable_positions(config) == 4096
