"""Behaviour cloning: fit a policy to the expert's actions."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from raykiln import sdk
from raykiln.kinds.robot.imitate.episodes import Demonstration
from raykiln.kinds.robot.imitate.frames import Observation, View, turned
from raykiln.kinds.robot.imitate.policy import Policy
from raykiln.kinds.robot.imitate.settings import Cloning

_LEAST_SPREAD = 0.1
"""Of a feature, when it is standardised. A resting body's trembling must not become a large input."""
_SWITCH_WEIGHT = 10
"""Of a step at which an action jumps by over half its range. A gripper closes once in an episode, and otherwise stays
as it is, so a policy that only copied its opening would be nearly right and never close it."""


def samples(view: View, demonstrations: Sequence[Demonstration]) -> tuple[np.ndarray, np.ndarray]:
    """The features and the actions, both in the view's frame."""
    seen = [Observation._make(row) for each in demonstrations for row in each.observations.tolist()]
    actions = np.concatenate([each.actions for each in demonstrations])
    targets = [turned(action, -view.heading(each)) for each, action in zip(seen, actions, strict=True)]
    return np.array([view.features(each) for each in seen]), np.array(targets)


def _weights(actions: np.ndarray) -> np.ndarray:
    jumps = np.abs(np.diff(actions, axis=0, prepend=actions[:1])).max(axis=1, keepdims=True)
    return np.where(jumps > 1, _SWITCH_WEIGHT, 1.0)


def clone(view: View, demonstrations: Sequence[Demonstration], train: Cloning) -> tuple[Policy, float]:
    """And its loss, the weighted mean of the absolute errors."""
    x, y = samples(view, demonstrations)
    weight = np.concatenate([_weights(each.actions) for each in demonstrations])
    # A feature that never varied is ignored: its untrained weights would only add noise under a shift.
    mean, scale = x.mean(axis=0), (np.ptp(x, axis=0) > 1e-9) / np.maximum(x.std(axis=0), _LEAST_SPREAD)
    linear = [nn.Linear(*sizes) for sizes in itertools.pairwise([x.shape[1], *train.hidden, y.shape[1]])]
    network = nn.Sequential(*[part for layer in linear for part in (layer, nn.ReLU())][:-1])
    fitted = sdk.fit(
        network,
        ((x - mean) * scale, y, weight / weight.mean()),
        None,
        loss=lambda model, x, y, weight: (weight * (model(x) - y).abs()).mean(),
        optimizer=lambda parameters: torch.optim.Adam(parameters, train.lr, fused=True),
        steps=train.steps,
        batch=train.batch,
        cosine=True,
    )
    (weights, biases), *rest = (
        (layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy()) for layer in linear
    )
    return Policy(view, ((weights * scale, biases - weights @ (mean * scale)), *rest)), fitted.best.train_loss
