"""Of the ranks that ended badly, find the one that was the cause, and tell a lost process from a mistake."""

import re
import signal
from collections.abc import Mapping, Sequence

from raykiln.errors import RaykilnError, TrainingError, WorkerLost, hardware_fault

LAST_LINES = 20
_WIDEST = 400
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_LOST_PEER = re.compile(r"gloo/transport|DistNetworkError|ncclRemoteError|remote process exited|operation timeout")
"""What PyTorch says in a rank whose peer has gone."""


def explain(codes: Mapping[int, int], tails: Mapping[int, Sequence[str]]) -> RaykilnError:
    """`codes` has the ranks that ended by themselves, in that order, and `tails` every rank's last lines."""
    failed = [rank for rank, code in codes.items() if code]
    who = {rank: f"rank {rank}" if len(tails) > 1 else "the script" for rank in failed}
    for rank in failed:
        # A shell that ran the program gives 128 more than the signal.
        if (number := -codes[rank] if codes[rank] < 0 else codes[rank] - 128) in _FROM_OUTSIDE:
            return WorkerLost(f"{who[rank]} got {signal.Signals(number).name}", died=number == signal.SIGKILL)
    for rank in failed:
        if fault := hardware_fault("\n".join(tails[rank]), f"the GPU of {who[rank]}"):
            return fault
    causes = [rank for rank in failed if not _LOST_PEER.search("\n".join(tails[rank]))]
    if not causes and len(failed) == len(codes) and len(tails) > 1:
        return WorkerLost(f"{who[failed[0]]} lost its connection to another")
    rank = (causes or failed)[0]
    how = f"exited with code {code}" if (code := codes[rank]) > 0 else f"was ended by {_name_of(-code)}"
    lines = "".join(f"\n  {line[:_WIDEST]}" for line in tails[rank])
    return TrainingError(f"{who[rank]} {how}" + (f".\nIts last lines:{lines}" if lines else ", and printed nothing."))


def _name_of(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"
