"""Run PSRO in this process, with no cluster."""

import contextlib

from raykiln.checks.job import load_job
from raykiln.engines.tasks.loop import Stopwatch
from raykiln.kinds.psro.loop import ExactOracle, Psro
from raykiln.kinds.psro.payoffs import Plans
from raykiln.kinds.psro.plan import ReadGame, preflight
from raykiln.spec.placement import Placement


def psro_job(**values):
    return load_job({"kind": "psro", **values}).job


def iterate(job, stopwatch=None, state=None, placement=None):
    """Each iteration's state."""
    tree, stopwatch = preflight(job, 1, None).data, stopwatch or Stopwatch()
    tree = tree.tree if isinstance(tree, ReadGame) else tree
    plans = Plans(tree) if tree else None
    if job.trains_a_network():
        from raykiln.kinds.psro.oracles.learned import learned_oracle

        opened = learned_oracle(job, plans is not None, placement or Placement(1), stopwatch)
    else:
        opened = contextlib.nullcontext(ExactOracle(plans))
    with opened as oracle:
        psro = Psro(job, oracle, plans, stopwatch=stopwatch)
        yield (state := state or psro.first())
        while state.iteration < job.iterations:
            yield (state := psro.next(state))
