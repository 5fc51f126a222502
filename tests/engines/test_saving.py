import torch

from raykiln.checks.job import load_job
from raykiln.engines.gradient.trained import read_weights
from raykiln.runs.folder import RunFolder
from raykiln.storage.store import Store
from support.distributed import on_processes
from support.pretraining import tiny_job
from support.saving import step_and_save


def test_a_checkpoint_is_whole_once_save_checkpoint_returns(tmp_path):
    job, folder = load_job(tiny_job("unread.txt")).job, RunFolder(Store(tmp_path))
    [weights] = on_processes(1, step_and_save, job, folder)
    torch.testing.assert_close(read_weights(folder), weights, atol=0, rtol=0)
