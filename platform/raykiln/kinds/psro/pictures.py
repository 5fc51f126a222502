"""The empirical game, and the mixtures over time."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raykiln.engines.charts import png
from raykiln.kinds.psro.state import State


def draw_payoffs(state: State) -> bytes:
    panels = {"Player 0's payoff": state.payoffs[0], "Player 1's payoff": state.payoffs[1]}
    if len(state.populations) == 1:
        panels = {"The row's payoff": state.payoffs[0], "Welfare": state.payoffs.sum(axis=0)}
    return _heat_maps(panels, "player 1's policy", "player 0's policy", cmap="viridis")


def draw_mixtures(state: State) -> bytes:
    unborn = np.tri(state.iteration + 1, k=-1, dtype=bool)
    titles = ["Each policy's weight"] if len(state.populations) == 1 else ["Player 0's weights", "Player 1's weights"]
    panels = {title: np.where(unborn, np.nan, state.history[:, seat].T) for seat, title in enumerate(titles)}
    return _heat_maps(panels, "iteration", "policy", cmap="magma_r", vmin=0, vmax=1)


def _heat_maps(panels: dict[str, np.ndarray], across: str, down: str, **style: object) -> bytes:
    figure = Figure(figsize=(5.5 * len(panels), 4.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        figure.colorbar(axes.imshow(values, **style), ax=axes, shrink=0.85)
        axes.set(title=title, xlabel=across, ylabel=down)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    return png(figure)
