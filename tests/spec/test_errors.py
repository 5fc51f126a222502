import pickle

import pytest

from raykiln.errors import WorkerLost, nearest, suggest


@pytest.mark.parametrize(
    ("word", "near", "sentence"),
    [
        ("widht", "width", "Did you mean width?"),
        ("HEADS", "heads", "Did you mean heads?"),
        ("optimizer", None, "Choose from: width, heads."),
    ],
)
def test_only_a_near_word_is_offered(word, near, sentence):
    assert nearest(word, iter(["width", "heads"])) == near
    assert suggest(word, iter(["width", "heads"])) == sentence


@pytest.mark.parametrize("fields", [{}, {"died": True}])
def test_a_lost_worker_is_the_same_in_another_process(fields):
    loss = pickle.loads(pickle.dumps(WorkerLost("a worker went away", **fields)))
    assert (str(loss), loss.died) == ("a worker went away", bool(fields))
