"""`fit`, against closed forms and a plain loop."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from raykiln import sdk

DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(101, 3))
Y = X @ [1.0, -2.0, 0.5] + 3 + DRAW.normal(0, 0.5, 101)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error_of(model, x, y):
    with torch.no_grad():
        return float(np.mean((model(torch.tensor(x).float())[:, 0].numpy() - y) ** 2))


def test_it_finds_the_least_squares_fit():
    lbfgs = lambda parameters: torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe")  # noqa: E731
    model = sdk.fit(nn.Linear(3, 1).double(), (X, Y), None, epochs=3, batch=None, optimizer=lbfgs).model
    exact = np.linalg.lstsq(np.c_[X, np.ones(101)], Y)[0]
    np.testing.assert_allclose([*model.weight[0].tolist(), model.bias.item()], exact, atol=1e-4)


def test_it_takes_the_steps_of_a_plain_loop():
    plain = copy.deepcopy(model := nn.Linear(3, 2))
    x, y = torch.tensor(X).float(), torch.tensor(Y > 3).long()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1, weight_decay=0.3)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + np.cos(np.pi * step / 5))
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
    sdk.fit(model, (X, y), None, epochs=5, batch=None, lr=0.1, weight_decay=0.3, cosine=True, clip=0.2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_it_stops_early_and_keeps_the_best_epoch_with_its_buffers():
    model = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.ReLU(), nn.Linear(64, 1))
    # 21 rows in batches of 10 would leave one row over, which BatchNorm refuses.
    fitted = sdk.fit(model, (X[:21], Y[:21]), (X[21:], Y[21:]), batch=10, lr=0.02, patience=5)
    assert fitted.stopped_early and fitted.history[-1].number == fitted.best.number + 5 > 5
    assert fitted.best.val_loss == min(each.val_loss for each in fitted.history)
    assert not model.training and error_of(model, X[21:], Y[21:]) == pytest.approx(fitted.best.val_loss, rel=1e-5)


def test_the_rows_that_it_holds_out_are_never_trained_on_and_each_other_once_an_epoch():
    seen = {True: [], False: []}

    def loss(model, rows):
        seen[model.training] += rows.tolist()
        return model(rows[:, None].float()).mean()

    fitted = sdk.fit(nn.Linear(1, 1), (np.arange(50),), 0.2, loss=loss, epochs=1, batch=7)
    assert len(seen[True]) == 40 and sorted(seen[True] + seen[False][-10:]) == list(range(50))
    assert not fitted.stopped_early


def test_a_loss_may_differentiate_by_its_inputs():
    def slope_of_two(model, x):
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return ((slope - 2) ** 2).mean()

    model = sdk.fit(nn.Linear(1, 1), (X[:, :1],), loss=slope_of_two, lr=0.1).model
    assert model.weight.item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(
    ("train", "options", "error", "words"),
    [
        ((X, Y[:-1]), {}, sdk.TrainingError, "101 and 100 rows"),
        (X, {}, sdk.TrainingError, "Give a tuple of arrays"),
        ((X, np.c_[Y, Y]), {}, sdk.TrainingError, r"shape of \(1,\) for a row, and its target has \(2,\)"),
        ((X, Y > 3), {}, sdk.TrainingError, "classes, and the model gives one number"),
        ((X, Y), {"val": 1.5}, sdk.TrainingError, "share between 0 and 1"),
        ((X * np.nan, Y), {}, sdk.Diverged, "not finite in epoch 1"),
    ],
)
def test_a_mistake_is_named(train, options, error, words):
    with pytest.raises(error, match=words):
        sdk.fit(nn.Linear(3, 1), train, **options)


def test_a_long_fit_answers_a_stop(work):
    assert work("fitting_for_ever").status == "stopped"


def test_it_imports_neither_deepspeed_nor_ray():
    script = (
        "import sys, torch; from raykiln import sdk;"
        "sdk.map(lambda _: sdk.fit(torch.nn.Linear(1, 1), (torch.ones(4, 1), torch.ones(4)), epochs=1), [0]);"
        "print({'deepspeed', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_a_gpu_and_gives_the_model_back_where_it_was():
    devices = set()

    def loss(model, x, y):
        devices.update((x.device.type, model.weight.device.type))
        return nn.functional.mse_loss(model(x)[:, 0], y)

    fitted = sdk.fit(nn.Linear(3, 1), (X, Y), (X, Y), loss=loss, lr=0.1)
    assert devices == {"cuda"} and error_of(fitted.model, X, Y) == pytest.approx(fitted.best.val_loss, rel=1e-3)
