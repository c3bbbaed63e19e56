import pytest
import torch


class Bilinear:
    """A nonconvex finite sum in two coupled blocks, h_i = ½ (a_i·u · b_i·v − y_i)², in float64."""

    n = 23  # Prime, so that chunks and fixed minibatches are uneven.

    def __init__(self):
        generator = torch.Generator().manual_seed(1)
        self.a, self.b, self.y, u, v = (
            torch.randn(shape, generator=generator, dtype=torch.float64)
            for shape in [(self.n, 3), (self.n, 2), (self.n,), (3,), (2,)]
        )
        self.params = [u.requires_grad_(), v.requires_grad_()]
        self.batches = []

    def __call__(self, batch=slice(None)):
        self.batches.append(batch)
        u, v = self.params
        return ((self.a[batch] @ u) * (self.b[batch] @ v) - self.y[batch]).square().mean() / 2

    def compute_gradient(self, block, point, batch=slice(None)):
        """Return the analytic gradient in `block` at `point`."""
        a, b = self.a[batch], self.b[batch]
        left, right = a @ point[0], b @ point[1]
        residual = (left * right - self.y[batch]) / len(a)
        return a.T @ (residual * right) if block == 0 else b.T @ (residual * left)

    def make_groups(self, first=None, second=None):
        return [
            {"params": [p], **(options or {})}
            for p, options in zip(self.params, [first, second], strict=True)
        ]

    def clone_params(self):
        return [param.detach().clone() for param in self.params]

    def run_steps(self, optimizer, steps):
        for _ in range(steps):
            optimizer.step(self)
        return self.clone_params()


@pytest.fixture
def problem():
    return Bilinear()


@pytest.fixture
def problem_copy():
    return Bilinear()
