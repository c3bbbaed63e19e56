"""The library neither advances nor rewinds the global generator, which all threads share."""

from concurrent.futures import ThreadPoolExecutor

import torch

import stm
from stm.numerics.private_generator import PrivateGenerator


def test_other_threads_keep_their_sequence():
    expected = torch.rand(2).tolist()
    torch.manual_seed(0)
    with PrivateGenerator(), ThreadPoolExecutor(1) as pool:
        torch.nn.Linear(3, 3), torch.randn(3), torch.empty(3).uniform_(), torch.randperm(3)
        first = pool.submit(torch.rand, 1).result().item()
    assert [first, torch.rand(1).item()] == expected


def test_seed_gives_the_draws_of_manual_seed():
    torch.manual_seed(7)
    expected = torch.nn.Linear(3, 3).state_dict()
    with PrivateGenerator(7):
        torch.testing.assert_close(torch.nn.Linear(3, 3).state_dict(), expected, rtol=0, atol=0)


def test_threads_draw_distinct_conditional_samples():
    model = stm.GaussianMixture(2, 3).double()
    with ThreadPoolExecutor(4) as pool:
        samples = list(pool.map(lambda _: model.condition([0], [1.0]).sample(1), range(100)))
    assert len(torch.cat(samples).unique(dim=0)) == 100
