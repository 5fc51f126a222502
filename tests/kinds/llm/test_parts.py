"""The chunked loss, Muon's iteration and the sharpness estimate, each against an independent one."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from raykiln import InputError
from raykiln.checks.job import load_job
from raykiln.kinds.llm.model.loss import IGNORED, Head
from raykiln.kinds.llm.model.shape import Shape
from raykiln.kinds.llm.model.transformer import Attention, Transformer
from raykiln.kinds.llm.optim.blockwise import block_type
from raykiln.kinds.llm.optim.muon import Muon
from raykiln.kinds.llm.optim.settings import OptimizerSettings
from raykiln.kinds.llm.optim.sharpness import BLOCKS, average, probe


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_the_chunked_loss_has_the_plain_ones_gradients_and_never_holds_all_logits(bf16, tolerance):
    torch.manual_seed(0)
    head, hidden, targets = Head(8, 9000), torch.randn(4, 550, 8, requires_grad=True), torch.randint(9000, (4, 550))
    targets[1, 100:] = IGNORED
    with LargestTensor() as largest:
        with torch.autocast("cpu", enabled=bf16):
            ours = head(hidden, targets)
        gradients = torch.autograd.grad(0.5 * ours, [hidden, head.weight])
    plain = functional.cross_entropy(head(hidden).flatten(0, 1), targets.flatten(), reduction="sum")
    assert ours.item() == pytest.approx(plain.item(), rel=tolerance / 100)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(0.5 * plain, [hidden, head.weight]), atol=tolerance / 5, rtol=0
    )
    assert largest.elements < targets.numel() * 9000 / 4


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_bf16_attention_by_plain_products_equals_the_fused_kernel(kv_heads):
    torch.manual_seed(0)
    attention, hidden = Attention(Shape("llama", 11, 1, 4, kv_heads, 32, 8, 9)), 3 * torch.randn(2, 9, 32)
    with torch.autocast("cpu"):
        trained = attention(hidden, None, None)
        with torch.no_grad():
            fused = attention(hidden, None, None)
    assert 0 < (trained - fused).abs().max() < 0.02 * fused.abs().max()


def test_muon_steps_as_pytorchs_own_does_in_bf16():
    ours, theirs = (Transformer(Shape("llama", 11, 1, 2, 2, 16, 40, 8)) for _ in "ab")
    matrices = [each for name, each in theirs.named_parameters() if name.startswith("layers") and each.ndim == 2]
    optimizers = Muon(ours, OptimizerSettings(name="muon")), torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
    for step in range(3):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            torch.manual_seed(step)
            for tensor in model.parameters():
                tensor.grad = torch.randn_like(tensor)
            for group in optimizer.param_groups:
                group["lr"] = 1.0
            optimizer.step()
    for name in ("layers.0.ffn.up.weight", "layers.0.ffn.down.weight"):
        own, peer = (model.get_parameter(name) for model in (ours, theirs))
        assert (own - peer).norm() < 0.03 * peer.norm()


def test_sharpness_is_the_mean_of_the_exact_fisher_diagonal():
    model, tokens = Transformer(Shape("gpt2", 5, 1, 2, 2, 8, 8, 3)), torch.tensor([[0, 3, 1], [4, 4, 2]])
    for tensor in model.parameters():
        tensor.data.normal_(std=0.5, generator=torch.Generator().manual_seed(tensor.numel()))
    sums, sizes = dict.fromkeys(BLOCKS, 0.0), dict.fromkeys(BLOCKS, 0)
    for log_probability in model(tokens).log_softmax(dim=-1).flatten():
        gradients = torch.autograd.grad(log_probability, list(model.parameters()), retain_graph=True)
        for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
            sums[block_type(name)] += log_probability.exp().item() * gradient.square().sum().item() / tokens.numel()
    for name, tensor in model.named_parameters():
        sizes[block_type(name)] += tensor.numel()
    state = torch.get_rng_state()
    estimate, _ = average([probe(model, tokens, BLOCKS, seed) for seed in range(600)])
    assert estimate == pytest.approx({block: sums[block] / sizes[block] for block in BLOCKS}, rel=0.2)
    assert torch.equal(state, torch.get_rng_state()) and all(each.grad is None for each in model.parameters())


def job(*overrides):
    return load_job({"kind": "llm.pretrain", "data": {"files": "a.txt"}}, overrides).job


def test_each_optimiser_has_its_own_usual_ratios():
    assert job().optimizer.ratios() == {"emb": 10, "qk": 8, "ffn": 6, "vo": 4, "norm": 1}
    partly_given = job("optimizer.name=adam-mini", "optimizer.blockwise.emb=7").optimizer
    assert partly_given.ratios() == {"emb": 7, "qk": 1, "ffn": 4, "vo": 4, "norm": 1}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optimizer.momentum=0.9"], "optimizer.momentum: adamw takes optimizer.betas"),
        (["train.offload=true", "train.zero=0"], "train.offload: needs a sharded"),
        (["optimizer.blockwise=auto", "optimizer.warmup_steps=0"], "end of the warm-up, and there is none"),
        (["optimizer.blockwise=auto", "optimizer.warmup_steps=100"], "Use 99 or fewer"),
        (["model.init_from=a/b", "model.layers=2"], "model.layers: follows from model.init_from"),
        (["data.mix.a.files=b.txt"], "data.files: does not apply beside data.mix"),
        (["data.files=null", "data.mix.a.weight=2"], "data.mix.a.files: give either files"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        job(*overrides)
