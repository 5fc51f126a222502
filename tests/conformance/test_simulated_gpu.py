"""The simulated GPU takes what CUDA takes, refuses what CUDA refuses, and computes what the CPU computes."""

import os

import pytest
import torch

from raykiln.testing import SimulatedGpu
from support.on_either_device import types_under_autocast, value_of, weights_after_a_step

TAKEN = [
    "x * torch.tensor(2.0) % 3",
    "x[torch.tensor([1, 0])]",
    "x.index_put((torch.tensor([0]),), x[1])",
    "x[x > 1]",
    "torch.add(x, 1, out=x.new_empty(0))",
    "torch.empty(2, 2).copy_(x.T).to(x.device, non_blocking=True)",
    "torch.fft.fft(x).conj().resolve_conj()",
    "torch.rand(3, device=x.device, generator=torch.Generator(x.device).manual_seed(1))",
    "copy.deepcopy(x[1])",
    "saved_and_loaded(x)",
]
REFUSED = [
    "x + torch.ones(2)",
    "torch.ones(2, 2) @ x",
    "torch.ones(2)[x.long()[0]]",
    "x.index_select(0, torch.tensor([0]))",
    "torch.zeros(()).add_(x.sum())",
    "torch.stack([x.sum(), torch.tensor(1.0)])",
    "x.uniform_(generator=torch.Generator())",
    "x.__array__()",
    "x.pin_memory()",
    "nn.GRU(2, 2)(x)",
]
LAYERS = [
    "nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.RMSNorm(4), nn.BatchNorm1d(2), nn.Dropout())",
    "nn.Conv1d(2, 2, 2)",
    "nn.LSTM(4, 2)",
    "nn.TransformerEncoderLayer(4, 2, 8, dropout=0)",
]


@pytest.mark.parametrize("code", TAKEN)
def test_it_gives_the_cpus_answer(simulated_gpu, code):
    assert simulated_gpu.call(value_of, code, True) == value_of(code, False)


@pytest.mark.parametrize("code", REFUSED)
def test_it_refuses_what_only_the_cpu_takes(simulated_gpu, code):
    with pytest.raises(AssertionError, match=r"^DeviceMistake: "):
        simulated_gpu.call(value_of, code, True)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_learns_as_on_the_cpu(simulated_gpu, layer):
    found = simulated_gpu.call(weights_after_a_step, layer, True)
    assert found == pytest.approx(weights_after_a_step(layer, False), abs=1e-5)


def test_autocast_lowers_its_products_and_nothing_else(simulated_gpu):
    assert simulated_gpu.call(types_under_autocast) == (torch.bfloat16, torch.float32, torch.float32, torch.float32)


def test_a_process_that_dies_is_reported_with_its_last_words(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'last words'); os._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with SimulatedGpu() as gpu, pytest.raises(AssertionError, match="died:\nlast words"):
        gpu.call(os.getpid)
