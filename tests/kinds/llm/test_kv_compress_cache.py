"""The compressed cache in tiny random models of many architectures, against the cache of `transformers`."""

import functools
import gc
import types

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from raykiln import InputError
from raykiln.kinds.llm.kv_compress.cache import CompressedCache, Scheme, keep_cache_in_generate
from raykiln.kinds.llm.kv_compress.calibration import unrotated_states
from raykiln.kinds.llm.kv_compress.codec import Predictor, Stage, sources, stages_for
from raykiln.kinds.llm.kv_compress.layout import Layout, Stream, layers_to_compress, measure_layout
from raykiln.kinds.llm.kv_compress.quantizer import Lossless
from raykiln.kinds.llm.kv_compress.scoring import held_bytes, require_faithful, score_window

CONTEXT = 256
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": CONTEXT, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [1.5 + each for each in range(8)]}
MIXED = {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
MODELS = {
    "llama": ("llama", GROUPED),
    "gpt2": ("gpt2", {}),
    "yarn": ("qwen3", GROUPED | {"rope_parameters": YARN}),
    "longrope": ("phi3", {"rope_parameters": LONG | {"rope_theta": 1e4}, "original_max_position_embeddings": 20}),
    "partial": ("gpt_neox", {}),
    "interleaved": ("gptj", {"rotary_dim": 8}),
    "by layer type": ("gemma3_text", GROUPED | MIXED | {"sliding_window": 128}),
    "short window": ("gemma3_text", GROUPED | MIXED | {"sliding_window": 8}),
    "only windows": ("mistral", GROUPED | {"sliding_window": 8}),
    "experts": ("mixtral", GROUPED | {"num_local_experts": 2}),
    "latent": ("deepseek_v3", LATENT | {"v_head_dim": 8}),
    "hybrid": ("lfm2", GROUPED | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "full_attention"]}),
    "alibi": ("bloom", {}),
}
IDS = torch.randint(1, 50, (2, 40), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(14) >= torch.tensor([[0], [9]])).long()

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def new_network(name):
    model_type, changes = MODELS[name]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes)).eval()


@functools.cache
def measured(name):
    network = new_network(name)
    return network, measure_layout(network, CONTEXT, [3, 4, 5])


def scheme_of(layout, bits=None, first=2, recent=6):
    """With random predictors. Without `bits`, nothing is quantised."""
    widths, draw = layout.widths, functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    predictors = [
        Predictor((0.1 * draw(width, sum(widths[each] for each in sources(stream)))).half(), draw(width).half())
        for stream, width in enumerate(widths)
    ]
    stages = stages_for(predictors, bits) if bits else [Stage(each, Lossless()) for each in predictors]
    return Scheme(layout, stages, first, recent)


def in_steps(network, cache, ids, step):
    return torch.cat([network(each, cache=cache).logits for each in ids.split(step, dim=1)], dim=1).log_softmax(dim=-1)


def generated(network, cache, **options):
    options |= {"max_new_tokens": 14, "return_dict_in_generate": True, "output_logits": True}
    output = network.generate(IDS[:, :14] * MASK, attention_mask=MASK, cache=cache, **options)
    return output.sequences.tolist(), torch.stack(output.logits), output.cache


@pytest.mark.parametrize("name", MODELS)
def test_with_nothing_quantised_the_answers_are_those_of_the_plain_cache(name):
    network, layout = measured(name)
    cache = CompressedCache(network.config, scheme_of(layout))
    exact = in_steps(network, DynamicCache(config=network.config), IDS[:1], 5)
    torch.testing.assert_close(in_steps(network, cache, IDS[:1], 5), exact, atol=2e-4, rtol=0)
    assert cache.layers[layout.layers[-1]].compressed == 40
    assert not layout.unexplained


@pytest.mark.parametrize(
    ("name", "source", "tokens"),
    [
        ("llama", "model.layers.1.self_attn.k_proj", 40),
        ("yarn", "model.layers.1.self_attn.k_norm", 40),
        ("interleaved", "transformer.h.1.attn.k_proj", 40),
        ("by layer type", "model.layers.1.self_attn.k_norm", 40),
        ("by layer type", "model.layers.2.self_attn.k_norm", 40),
        ("partial", "gpt_neox.layers.1.attention.query_key_value", 40),
        ("longrope", "model.layers.1.self_attn.qkv_proj", 20),
        ("longrope", "model.layers.1.self_attn.qkv_proj", 21),
    ],
)
def test_the_keys_are_turned_back_into_those_before_the_rotary_embedding(name, source, tokens):
    (network, layout), seen = measured(name), []
    with network.get_submodule(source).register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
        keys = unrotated_states(network, layout, IDS[0, :tokens], first_tokens=0)[2 * int(source.split(".")[2])]
    before = {
        "partial": lambda fused: fused.unflatten(1, (2, 3, -1))[:, :, 1],
        "longrope": lambda fused: fused[:, 32:64],
        "by layer type": lambda by_head: by_head.transpose(0, 1),
    }.get(name, lambda keys: keys)(seen[0])
    scale = network.model.rotary_emb.attention_scaling if name in ("yarn", "longrope") else 1
    torch.testing.assert_close(keys, scale * before.flatten(1), atol=1e-3, rtol=0)


def test_the_layout_tells_the_architectures_apart():
    assert not measured("gpt2")[1].rotations and not measured("alibi")[1].rotations
    assert len(measured("by layer type")[1].rotations) == 2
    assert (measured("short window")[1].layers, measured("hybrid")[1].layers) == ([0, 2], [1, 2])
    assert (measured("longrope")[1].long_beyond, measured("llama")[1].long_beyond) == (19, None)
    assert [each.rotation for each in measured("latent")[1].streams] == [None, 0, None, 0]


def test_the_rotation_is_found_in_bf16_and_holds_over_a_long_context():
    network = new_network("llama").bfloat16()
    [rotation] = (layout := measure_layout(network, 131_072, [3, 4, 5])).rotations
    assert rotation.frequencies[4:] == pytest.approx(network.model.rotary_emb.inv_freq.tolist(), abs=1e-6)
    require_faithful(network, layout, IDS[0])


def test_keys_that_change_by_no_rotation_are_named(monkeypatch):
    network = new_network("llama")
    turn = network.model.rotary_emb.forward

    def growing(states, position_ids):
        return [each * (1 + position_ids[..., None] / 50) for each in turn(states, position_ids)]

    monkeypatch.setattr(network.model.rotary_emb, "forward", growing)
    assert measure_layout(network, CONTEXT, [3, 4, 5]).unexplained == [0, 1]


def test_a_model_that_changes_its_cache_in_place_is_refused():
    def clear(module, args, kwargs):
        if (keys := kwargs["cache"].layers[0].keys) is not None:
            keys.zero_()

    network = new_network("llama")
    network.model.layers[1].register_forward_pre_hook(clear, with_kwargs=True)
    with pytest.raises(InputError, match="even with nothing quantised"):
        require_faithful(network, measured("llama")[1], IDS[0])


def test_a_model_without_attention_is_refused():
    with pytest.raises(InputError, match=r"mamba model.*none of its layers"):
        layers_to_compress(AutoConfig.for_model("mamba"), CONTEXT)


@pytest.mark.parametrize("name", ["llama", "gpt2", "interleaved", "short window", "hybrid"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_takes_left_padded_batches_and_beams(name, beams):
    network, layout = measured(name)
    tokens, logits, _ = generated(network, CompressedCache(network.config, scheme_of(layout), MASK), num_beams=beams)
    exact_tokens, exact_logits, _ = generated(network, None, num_beams=beams)
    assert tokens == exact_tokens
    torch.testing.assert_close(logits, exact_logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("name", "mask"), [("llama", None), ("gpt2", None), ("interleaved", MASK)])
def test_a_padded_row_is_compressed_as_it_is_alone(name, mask):
    """That needs its own positions, and its own first tokens kept exact."""
    network, layout = measured(name)
    scheme = scheme_of(layout, bits=2, recent=1)
    _, padded, _ = generated(network, CompressedCache(network.config, scheme, mask))
    options = {"max_new_tokens": 14, "return_dict_in_generate": True, "output_logits": True}
    alone = network.generate(IDS[1:, 9:14], cache=CompressedCache(network.config, scheme), **options).logits
    torch.testing.assert_close(padded[:, 1], torch.cat(alone), atol=1e-3, rtol=0)


def test_a_batch_whose_padding_is_unknown_is_refused():
    network, layout = measured("alibi")
    with pytest.raises(InputError, match="attention_mask="):
        generated(network, CompressedCache(network.config, scheme_of(layout)))


def test_guessed_tokens_are_cropped_even_once_they_are_compressed():
    (network, layout), prompt = measured("llama"), IDS[:1, :6].repeat(1, 3)
    cache = CompressedCache(network.config, scheme_of(layout, recent=3))
    guessed = network.generate(prompt, cache=cache, max_new_tokens=20, prompt_lookup_num_tokens=5)
    assert guessed.tolist() == network.generate(prompt, max_new_tokens=20).tolist()


def test_phi3_keeps_the_compressed_cache_when_it_takes_the_long_frequencies():
    network, layout = new_network("longrope"), measured("longrope")[1]
    cache = CompressedCache(network.config, scheme_of(layout), MASK)
    tokens, _, last = generated(network, cache)
    assert last is not cache, "transformers keeps the cache now, so keep_cache_in_generate can go."
    keep_cache_in_generate(network)
    cache.reset()
    own_tokens, _, last = generated(network, cache)
    assert last is cache and own_tokens == tokens


def test_reading_gives_the_reconstruction_of_writing_with_the_first_and_recent_tokens_exact():
    network, layout = measured("gpt2")
    scheme, states = scheme_of(layout, bits=2), list(torch.randn(4, 1, 2, 9, 16))
    cache = CompressedCache(network.config, scheme)

    def update(tokens):
        pairs = [[each[:, :, tokens] for each in states[2 * layer : 2 * layer + 2]] for layer in (0, 1)]
        return [each for layer, pair in enumerate(pairs) for each in cache.update(*pair, layer)]

    assert torch.equal(torch.stack(update(slice(7))), torch.stack(states)[..., :7, :])
    written = []
    for stream, (stage, exact, read) in enumerate(zip(scheme.stages, states, update(slice(7, 9)), strict=True)):
        exact, read = (each.transpose(1, 2).flatten(2) for each in (exact, read))
        written.append(stage.encode(exact[:, :7], [written[each] for each in sources(stream)])[1])
        assert torch.equal(read, torch.cat([exact[:, :2], written[-1][:, 2:], exact[:, 7:]], dim=1))
        assert not torch.allclose(read, exact, atol=0.01)


def test_scoring_gives_the_numbers_of_decoding_one_token_at_a_time():
    (network, layout), ids = measured("llama"), IDS[:1, :24]
    scheme = scheme_of(layout, bits=2)
    own = in_steps(network, CompressedCache(network.config, scheme), ids[:, :-1], 1)[0, 6:]
    exact = network(ids[:, :-1]).logits.log_softmax(dim=-1)[0, 6:]
    kl, loss = map(torch.tensor, score_window(network, {"own": scheme}, ids[0])["own"])
    expected = torch.nn.functional.kl_div(own, exact, log_target=True, reduction="none").sum(dim=1)
    torch.testing.assert_close(kl, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(loss, torch.nn.functional.nll_loss(own, ids[0, 7:], reduction="none"), atol=1e-4, rtol=0)
    assert kl.mean() > 0.01


def reachable_bytes(root):
    """Of all tensors but the shared predictors, by the garbage collector's own references."""
    seen, waiting, storages = set(), [root], {}
    while waiting:
        if id(each := waiting.pop()) in seen or isinstance(each, type | types.ModuleType | Scheme):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        else:
            waiting += gc.get_referents(each)
    return sum(storages.values())


def test_the_cache_holds_packed_bits_and_little_else():
    network, layout = measured("llama")
    scheme = scheme_of(layout, bits=2, first=2, recent=8)
    cache = CompressedCache(network.config, scheme)
    in_steps(network, cache, IDS[:1, :39], 8)
    packed, exact, places = 32 * 2 * ((8 + 2) + (4 + 2)), (7 + 2) * 4 * 16 * 4, 39 * 4 + 2 * 8
    assert reachable_bytes(cache) == cache.nbytes() == packed + exact + places
    assert held_bytes(network, scheme, 39, torch.float32) == (cache.nbytes(), 39 * 4 * 16 * 2)


def test_predictors_of_another_model_are_refused():
    network, _ = measured("llama")
    scheme = scheme_of(Layout([0, 1], [Stream(4, 8, None)] * 4, []))
    with pytest.raises(InputError, match="for 4 heads of size 8, and this model has 2 of size 8"):
        network(IDS[:1], cache=CompressedCache(network.config, scheme))
