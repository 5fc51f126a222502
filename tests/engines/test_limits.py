"""What the shared loop refuses, and what it advises."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from raykiln.checks.job import load_job
from raykiln.client.forks import Fork
from raykiln.engines.gradient.state import diverged
from raykiln.engines.gradient.untrained import Frozen
from raykiln.errors import InputError, TrainingError
from raykiln.runs.attempt import Attempt
from raykiln.spec.placement import Placement
from support.runs import make_run

LLM = {"kind": "llm.pretrain", "data": {"files": "stdlib:os.py"}}
MESH = {"kind": "mesh.transolver", "data": {"train": "unread.vtu", "targets": ["p"]}}
LIMITS = {"batch": 2**20, "steps": 10**9, "micro_batch": 10**9, "log_every": 10**9, "eval_every": 10**9}


@pytest.mark.parametrize("job", [LLM, MESH], ids=["llm", "mesh"])
@pytest.mark.parametrize(("key", "limit"), LIMITS.items())
def test_a_number_over_its_limit_is_refused(job, key, limit):
    assert getattr(load_job(job, {f"train.{key}": limit}).job.train, key) == limit
    with pytest.raises(InputError, match=f"train.{key}: 1,000,000,000,000 is over the limit of {limit:,}"):
        load_job(job, [f"train.{key}=1e12"])


def test_the_advice_after_a_divergence_can_be_followed(tmp_path):
    job = load_job(LLM, {"optimizer.lr": 0.5}).job
    attempt = Attempt(job, run := make_run(tmp_path, job), 1, Placement(1))
    message = str(diverged(attempt, 9, "the loss is nan"))
    assert "optimizer.lr=0.05" in message and "--from" not in message and "resume" not in message
    run.checkpoints.commit(5, 1, {}, {}, keep=1)
    assert f"--from {run.store.name} it begins at step 5" in str(diverged(attempt, 9, "the loss is nan"))
    assert Fork.of(run, None, load_job(LLM, {"optimizer.lr": 0.05})).checkpoint.step == 5


def test_a_parameter_that_is_unfrozen_later_is_not_left_untrained_in_silence():
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    frozen = Frozen(dict(model.named_parameters()), torch.optim.SGD(model.parameters()))
    model.bias.requires_grad_(True)
    with pytest.raises(TrainingError, match="bias was frozen"):
        frozen.require_unchanged()


def test_torch_still_recomputes_with_other_numpy_draws():
    """Once this fails, `recomputing_the_same_draws` can go."""
    one = torch.ones((), requires_grad=True)
    (drawn := checkpoint(lambda each: each * torch.tensor(np.random.random()), one, use_reentrant=False)).backward()
    assert one.grad != drawn
