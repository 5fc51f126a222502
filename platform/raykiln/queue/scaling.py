"""Ask an autoscaler for nodes."""

import time

import ray
import ray.util
from ray.util.placement_group import PlacementGroup

from raykiln.cluster.jobs_client import GROUP_LABEL
from raykiln.spec.placement import Placement

_PAUSE_SECONDS = 15.0


def may_scale() -> bool:
    """Ray tells neither whether an autoscaler runs nor its limits, but the nodes of one belong to groups."""
    return any(node["Labels"].get(GROUP_LABEL) for node in ray.nodes() if node["Alive"])


class Demand:
    """A pending placement group, as it adds to other jobs' and goes with its driver.

    Each call of Ray's `request_resources` would replace the last one's.
    """

    def __init__(self) -> None:
        self._group: PlacementGroup | None = None
        self._wanted: Placement | None = None
        self._paused_until = 0.0

    def show(self, wanted: Placement) -> None:
        """Call it often: room that Ray gives to the group is the queue's to hand out, and goes back here."""
        if wanted != self._wanted:
            self.withdraw()
        elif self._group and ray.util.placement_group_table(self._group)["state"] == "CREATED":
            self.withdraw()
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if self._group is None and time.monotonic() >= self._paused_until:
            self._group, self._wanted = ray.util.placement_group(wanted.bundles()), wanted

    def withdraw(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)
            self._group = None
