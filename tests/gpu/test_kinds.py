"""Every kind's conformance checks, with this machine's GPU in place of the simulated one."""

import os
from unittest import mock

import pytest
import torch

from raykiln.plugins.interface import installed_kinds
from raykiln.testing import check_kind, on_gpu
from raykiln.testing.comparing import same_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class ThisGpu:
    def call(self, function, *arguments):
        with mock.patch.dict(os.environ):
            return function(*arguments)


@pytest.mark.parametrize("kind", [name for name, entry in installed_kinds().items() if entry.dist.name == "raykiln"])
def test_a_kind_conforms_on_a_gpu(kind, monkeypatch):
    if kind == "evaluate":
        pytest.skip("its template needs a model, and each kind's own is scored on the GPU here")
    monkeypatch.setattr(on_gpu, "_operations", lambda: torch.cuda.memory_stats().get("allocation.all.allocated", 0))
    if kind == "table.kan":  # Its training magnifies rounding: two instruction sets of one CPU differ by 0.15%.
        monkeypatch.setattr(on_gpu, "_CLOSE", 5e-3)
    if kind == "events":  # That is a date as text, to the millisecond. It follows from `wait`, which is compared.
        monkeypatch.setattr(
            on_gpu, "same_rows", lambda *frames: same_rows(*(each.drop(columns="next_time") for each in frames))
        )
    check_kind(kind, gpu=ThisGpu())
