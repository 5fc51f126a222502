"""Train with the real loop, and count what a GPU would pay for: bytes moved, weights held whole, and waits."""

import contextlib
import weakref
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist

from raykiln.engines.gradient import layout, slices
from raykiln.engines.gradient.libraries import import_deepspeed
from raykiln.engines.gradient.tensor_file import TensorFile
from support.distributed import train_all
from support.pretraining import silent_task


def _spying(owner, name, note):
    real = getattr(owner, name)

    def spy(*arguments, **options):
        note(*arguments, **options)
        return real(*arguments, **options)

    return mock.patch.object(owner, name, spy)


def _counting_task(counts, attempt, world):
    task = silent_task(attempt, world)
    first_weights, parameters = task.first_weights, list(task.model.parameters())

    def note_whole(key):
        counts[key] = max(counts[key], sum(each.numel() for each in parameters if not each.is_meta))

    def watched_weights():
        for values in first_weights():
            note_whole("whole while built")
            yield values

    def after_the_layers(*_):
        note_whole("whole in a step")
        counts["misaligned"] = sum(each.data_ptr() % 16 > 0 for each in parameters)
        counts["casts are kept"] |= torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()

    task.first_weights = watched_weights
    task.model.final_norm.register_forward_hook(after_the_layers)
    return task


def _count(world, case):
    counts, read = Counter(), []

    def reduced(key):
        return lambda tensor, *_, **__: counts.update({key: tensor.nbytes * (tensor.dtype == torch.float32)})

    def reading(file, target, *_):
        counts.update({"read": target.nbytes})
        read.append((weakref.ref(target.untyped_storage()), target.untyped_storage().nbytes()))
        counts["held while read"] = max(
            counts["held while read"], sum({each(): size for each, size in read if each() is not None}.values())
        )

    accelerator = import_deepspeed("cpu").get_accelerator()
    with contextlib.ExitStack() as stack:
        # The model is tiny, so the sizes that suit a large one shrink too.
        stack.enter_context(mock.patch.object(layout, "_SMALLEST_BUCKET", 4096))
        stack.enter_context(mock.patch.object(slices, "_BYTES_IN_TURN", 4096))
        stack.enter_context(_spying(dist, "all_reduce", reduced("reduced for all")))
        stack.enter_context(_spying(dist, "reduce", reduced("reduced for one")))
        stack.enter_context(_spying(TensorFile, "read_into", reading))
        stack.enter_context(_spying(accelerator, "synchronize", lambda *_: counts.update(["waits"])))
        [error] = train_all(world, lambda *given: _counting_task(counts, *given), [case])
    assert error is None
    return counts


def count_all(world, cases):
    """Each (job, folder, data, checkpoint)'s counts on this worker."""
    return [_count(world, case) for case in cases]
