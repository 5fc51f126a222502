import itertools
from dataclasses import replace

import pytest
import torch

from raykiln.kinds.llm.model.generation import Sampling, sample_tokens
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.model.transformer import LayerCache, Transformer
from raykiln.kinds.llm.pretrain.settings import ModelSettings

LLAMA = Shape("llama", vocab=50, layers=2, heads=4, kv_heads=2, width=32, ffn=48, context=16)
GPT2 = Shape(
    "gpt2", vocab=50, layers=2, heads=4, kv_heads=4, width=32, ffn=128, context=16, bias=True, tie_embeddings=True
)
TOKENS = torch.randint(50, (3, 16), generator=torch.Generator().manual_seed(0))


def scrambled(shape):
    """A model whose weights are large enough for every part to matter."""
    model, generator = Transformer(shape), torch.Generator().manual_seed(1)
    for tensor in model.parameters():
        tensor.detach().add_(0.2 * torch.randn(tensor.shape, generator=generator))
    return model


def test_llama_matches_transformers():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    peer = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, rms_norm_eps=1e-5, **sizes))
    names = {
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "final_norm": "norm",
        **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
        **{f"ffn.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    model, weights = scrambled(LLAMA), {}
    for name, tensor in model.named_parameters():
        for ours, theirs in names.items():
            name = name.replace(f"{ours}.weight", f"{theirs}.weight")
        weights[name if name.startswith("lm_head") else f"model.{name}"] = tensor
    peer.load_state_dict(weights)
    torch.testing.assert_close(model(TOKENS), peer(TOKENS).logits, atol=2e-5, rtol=0)


def test_gpt2_matches_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel

    peer = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=4)).eval()
    model = scrambled(GPT2)
    pairs = [(peer.transformer.ln_f, [model.final_norm])]
    for theirs, ours in zip(peer.transformer.h, model.layers, strict=True):
        attention = ours.attention
        pairs += [(theirs.ln_1, [ours.attention_norm]), (theirs.ln_2, [ours.ffn_norm])]
        pairs += [(theirs.attn.c_attn, [attention.query, attention.key, attention.value])]
        pairs += [(theirs.attn.c_proj, [attention.output]), (theirs.mlp.c_fc, [ours.ffn.up])]
        pairs += [(theirs.mlp.c_proj, [ours.ffn.down])]
    with torch.no_grad():
        peer.transformer.wte.weight.copy_(model.embed_tokens.weight)
        peer.transformer.wpe.weight.copy_(model.embed_positions.weight)
        for theirs, parts in pairs:
            theirs.weight.copy_(torch.cat([part.weight for part in parts]).t())
            theirs.bias.copy_(torch.cat([part.bias for part in parts]))
    torch.testing.assert_close(model(TOKENS), peer(TOKENS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shape", [LLAMA, GPT2, replace(LLAMA, tie_embeddings=True), replace(GPT2, bias=False)])
def test_the_plan_counts_parameters_exactly(shape):
    assert shape.parameters() == sum(tensor.numel() for tensor in Transformer(shape).parameters())


@pytest.mark.parametrize(
    ("preset", "millions"),
    {
        "gpt2-0.12b": 124,
        "llama-0.13b": 134,
        "llama-0.25b": 237,
        "llama-0.5b": 522,
        "llama-0.75b": 743,
        "llama-1.1b": 1175,
    }.items(),
)
def test_presets_have_the_papers_sizes(preset, millions):
    shape = ModelSettings(preset=preset).shape(50_257)
    assert (shape.vocab, round(shape.parameters() / 1e6)) == (50_304, millions)


def test_weights_depend_on_the_seed_alone():
    first = Transformer(LLAMA, seed=3).state_dict()
    torch.manual_seed(99)
    torch.testing.assert_close(Transformer(LLAMA, seed=3).state_dict(), first, atol=0, rtol=0)
    assert not torch.equal(Transformer(LLAMA, seed=4).lm_head.weight, first["lm_head.weight"])


@pytest.mark.parametrize("shape", [LLAMA, GPT2])
def test_cached_decoding_equals_a_full_pass(shape):
    model, cache = scrambled(shape), [LayerCache(), LayerCache()]
    pieces = [model(part, cache=cache) for part in TOKENS.split([5, 1, 4, 6], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(TOKENS), atol=2e-5, rtol=0)


def test_recomputation_keeps_fewer_activations():
    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            model(TOKENS, TOKENS)
        return sum(sizes)

    assert kept(Transformer(LLAMA, activation_checkpointing=True)) < kept(Transformer(LLAMA)) / 3


def test_greedy_sampling_takes_the_likeliest_token():
    model, tokens = scrambled(LLAMA), [1, 2, 3]
    sampled = list(itertools.islice(sample_tokens(model, LLAMA, tokens, vocab=50, rules=Sampling(temperature=0)), 10))
    for _ in range(10):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert sampled == tokens[3:]


@pytest.mark.parametrize("shape", [LLAMA, GPT2])
def test_sampling_runs_past_the_context_and_never_draws_padding(shape):
    def draw(seed):
        rules = Sampling(temperature=3, top_k=0)
        tokens = sample_tokens(scrambled(shape), shape, list(range(40)), vocab=45, rules=rules, seed=seed)
        return list(itertools.islice(tokens, 100))

    assert max(first := draw(0)) < 45
    assert first == draw(0) != draw(1)
