import pytest

from raykiln.testing import SimulatedGpu


@pytest.fixture(scope="session")
def simulated_gpu():
    with SimulatedGpu() as gpu:
        yield gpu
