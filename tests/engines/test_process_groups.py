"""What workers send each other."""

import math
import pickle

import numpy as np
import pytest
import torch

from raykiln.engines.gradient.process_groups import from_bytes, to_bytes
from raykiln.errors import StorageError
from support.distributed import on_processes


def sample(rank):
    table = torch.arange(6 * rank, dtype=torch.bfloat16).reshape(3, 2 * rank).T
    return {"table": table, "rows": [np.full((rank, 2), 0.1), None], "numbers": [0.1 + rank, math.inf, 2**70, "é"]}


class Harmful:
    def __reduce__(self):
        return pytest.fail, ("a peer's code ran",)


def exchange(world):
    with pytest.raises(TypeError, match="not a Harmful"):
        world.gather_objects(Harmful())
    failure = world.from_leader(StorageError("the disk is full") if world.leads else Harmful())
    return world.gather_objects(sample(world.rank)), type(failure), str(failure)


def test_plain_data_of_any_size_arrives_exactly_and_nothing_else_is_sent():
    for gathered, *failure in on_processes(2, exchange):
        assert failure == [StorageError, "the disk is full"]
        for rank, (got, sent) in enumerate(zip(gathered, map(sample, range(2)), strict=True)):
            torch.testing.assert_close(got["table"], sent["table"], rtol=0, atol=0)
            np.testing.assert_array_equal(got["rows"][0], np.full((rank, 2), 0.1), strict=True)
            assert (got["rows"][1], got["numbers"]) == (None, sent["numbers"])


def test_a_pickle_from_a_peer_is_not_run():
    assert from_bytes(to_bytes([1])) == [1]
    with pytest.raises(Exception, match="header"):
        from_bytes(pickle.dumps(Harmful()))
