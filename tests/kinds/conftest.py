import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These models are tiny, and on a busy machine their threads spend most of the time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
