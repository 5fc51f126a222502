"""The quantiser and the predictors of `llm.kv-compress`, against closed forms, SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from scipy.spatial.distance import cdist
from sklearn import linear_model

from raykiln.kinds.llm.kv_compress.calibration import StateFiles, calibrate
from raykiln.kinds.llm.kv_compress.codec import Predictor, Stage, bits_per_value
from raykiln.kinds.llm.kv_compress.quantizer import Quantizer, codebook, pack, unpack
from raykiln.sdk import Store

CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("bits", "most"), [(2, 0.112), (3, 0.032), (4, 0.0085)])
def test_the_error_on_normal_values_is_that_of_the_papers_codebooks(bits, most):
    values, quantizer = normal(200, 1024), Quantizer(bits, 1024)
    error = (quantizer.decode(quantizer.encode(values)) - values).square().mean()
    assert 4**-bits < error <= most  # The lower bound is Shannon's.


@pytest.mark.parametrize("bits", range(2, 11))
def test_codes_are_packed_without_a_gap_and_come_back(bits):
    codes = torch.randint(1 << bits, (3, 13), generator=torch.Generator().manual_seed(0))
    packed = pack(codes, bits)
    for row, stored in zip(codes.tolist(), packed.tolist(), strict=True):
        number = sum(code << bits * place for place, code in enumerate(row))
        assert bytes(stored) == number.to_bytes(-(-13 * bits // 8), "little")
    assert unpack(packed, bits, 13).tolist() == codes.tolist()


@pytest.mark.parametrize(("bits", "width", "group"), [(2, 192, 64), (2.5, 24, 8), (1, 6, 2), (4, 2048, 1024)])
def test_the_quantiser_follows_the_formula(bits, width, group):
    values, words = normal(5, width) * 300 + 40, codebook(round(2 * bits), CPU).numpy()
    scales = values.view(-1, group).norm(dim=1, keepdim=True).bfloat16().float().numpy()
    pairs = (values.view(-1, group).numpy() @ hadamard(group) / scales).reshape(-1, 2)
    expected = scales * (words[cdist(pairs, words).argmin(axis=1)].reshape(-1, group) @ hadamard(group)) / group

    quantizer = Quantizer(bits, width)
    stored = quantizer.encode(values)
    np.testing.assert_allclose(quantizer.decode(stored), expected.reshape(5, width), atol=0.01)
    assert 8 * sum(each.nbytes for each in stored) == 5 * quantizer.bits_per_vector


def test_zeros_and_huge_values_stay_finite():
    values, quantizer = torch.stack([torch.zeros(64), normal(64) * 1e6]), Quantizer(4, 64)
    zeros, huge = quantizer.decode(quantizer.encode(values))
    assert not zeros.any()
    assert (huge - values[1]).norm() < 0.2 * values[1].norm()


def test_a_zero_predictor_leaves_the_plain_quantiser():
    values, below, quantizer = normal(7, 16), normal(7, 16, seed=1), Quantizer(2, 16)
    stage = Stage(Predictor(torch.zeros(16, 16).half(), torch.zeros(16).half()), quantizer)
    assert torch.equal(stage.encode(values, [below])[1], quantizer.decode(quantizer.encode(values)))


def test_bits_per_value_count_the_first_layer_and_the_scales():
    assert bits_per_value([192] * 60, 2) == pytest.approx((29 * 2 + 4) / 30 + 16 / 64)
    assert bits_per_value([768] * 24, 3) == pytest.approx((11 * 3 + 4) / 12 + 16 / 256)


@pytest.mark.parametrize("windows", [1, 5])
def test_each_predictor_is_the_ridge_regression_on_the_reconstructions_below_it(tmp_path, windows):
    """However the rows are shared out among windows, and so among workers."""
    widths, rows = [8, 16, 8, 16], 400
    shared = normal(rows + 100, 6)
    streams = [
        (shared @ normal(6, width, seed=seed) + 3 + 0.3 * normal(rows + 100, width, seed=9 + seed)).bfloat16().float()
        for seed, width in enumerate(widths, start=1)
    ]
    files, sizes = StateFiles(Store(tmp_path), widths), [rows // windows] * windows + [100]
    tokens = [files.write(index, [each.split(sizes)[index] for each in streams]) for index in range(len(sizes))]
    fitted = calibrate(files, tokens, 1, 2, CPU)

    known = []
    for targets, below, bits, predictor, r2 in zip(
        streams, [[], [0], [0], [2, 1]], [4, 4, 2, 2], fitted.predictors, fitted.r2, strict=True
    ):
        x = np.hstack([*(known[each] for each in below), np.ones((rows + 100, 1))])
        ridge = linear_model.Ridge(1e-3 * np.diag(x[:rows].T @ x[:rows]).mean(), fit_intercept=False)
        ridge.fit(x[:rows], targets[:rows].numpy())
        own = torch.cat([predictor.weight, predictor.bias[:, None]], dim=1).float()
        np.testing.assert_allclose(own, ridge.coef_, rtol=1e-3, atol=1e-4)

        predicted, quantizer = torch.tensor(x).float() @ own.T, Quantizer(bits, targets.shape[1])
        known.append((predicted + quantizer.decode(quantizer.encode(targets - predicted))).numpy())
        missed = (targets - predicted)[rows:].square().mean()
        assert r2 == pytest.approx(float(1 - missed / targets[rows:].var(dim=0, correction=0).mean()), abs=1e-4)
    np.testing.assert_allclose(fitted.means[3].bias, streams[3][:rows].mean(dim=0), rtol=1e-3)
