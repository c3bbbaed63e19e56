import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # avoid oversubscription: there is one worker per core

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
