"""Refinement of a start's means on all of the data, while the components share their weight and variances.

With many components and columns, a start's scatter matrices are mostly sampling error, and EM fits the means
to that error. Without them it finds a better optimum, in steps that cost a third as much.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stm.data.samples import Samples
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.structures import Diagonal
from stm.numerics.families import Gaussian
from stm.numerics.linalg import compute_row_products, to_widest_float, use_full_precision
from stm.numerics.sampling import draw_indices

_MIN_ROW_COUNT = 16_384  # With fewer rows, full-batch steps are cheap, and the start has seen many of them.
_MIN_SIZE = 512  # K·d. The parameters of a smaller start have little sampling error.
_TEST_ROW_COUNT = 2048
_MAX_TEST_LOSS = 0.1  # Nats per row. The start has the advantage that it has seen some of the test rows.
_BATCH_ROWS_PER_COMPONENT = 200
_MAX_STEPS = 48
_MOMENTUM = 0.5
_PLATEAU_STEPS, _PLATEAU_GAIN = 5, 0.01  # The steps end when this many gain less than this, in nats per row.
# A mean that shares its cluster with another moves to one that covers two. Masses are in multiples of 1/K.
_MAX_REDUNDANT_MASS, _MIN_DONOR_MASS = 0.75, 1.4
_MAX_REDUNDANT_PURITY = 0.9  # The mean responsibility of a component for its own rows.
_SPLIT_OFFSET = 0.5  # Standard deviations between a donor and its copy.
_MAX_RELOCATION_ROUNDS = 3
_MIN_LOG_RESPONSIBILITY = -30.0  # Its square is a normal number. Subnormal ones are slow.
_MIN_MASS = 1e-3  # In rows. A component with less keeps its mean.


@torch.no_grad()
def refine_means(model: MixtureModel, samples: Samples, seed: int) -> bool:
    """Replace a new model's start if equal weights and variances fit as well. Return whether they do."""
    if not _is_applicable(model, samples):
        return False
    start, generator = model.mixture(), np.random.default_rng(seed)
    variances = (start.weights[:, None] * start.structure.variances()).sum(0).expand_as(start.means)
    uniform = torch.zeros_like(start.log_weights).log_softmax(-1)
    shared = Mixture(uniform, start.means, Diagonal(variances), Gaussian())
    test_indices = draw_indices(generator, len(samples), _TEST_ROW_COUNT)
    gain = _compute_mean(lambda x: shared.log_prob(x) - start.log_prob(x), samples, test_indices)
    if not gain > -_MAX_TEST_LOSS:
        return False

    with use_full_precision(model.device):
        means = _SoftKMeans(samples, shared, generator, test_indices).fit_means()
    floor = to_widest_float(model.floor).unsqueeze(-2)
    structure = start.structure.from_raw(start.structure.blank(variances.sqrt(), model.rank), floor)
    model.assign(Mixture(uniform, means, structure, start.family))
    return True


def _is_applicable(model: MixtureModel, samples: Samples) -> bool:
    is_large = len(samples) >= _MIN_ROW_COUNT and model.n_components * model.dim >= _MIN_SIZE
    is_plain = (
        samples.total_weight == samples.nonzero_weight_count == len(samples) and not samples.custom_e_step
    )
    return is_large and is_plain and model.n_components > 1 and model.fixed_parts() <= {"family"}


def _compute_mean(function: Callable[[Tensor], Tensor], samples: Samples, indices: Tensor) -> float:
    """Return the mean of `function` over the rows at `indices`, in all processes."""
    values = torch.cat([function(x) for x, _ in samples.iterate_blocks(indices)])
    return float(samples.process_group.all_reduce_sum([to_widest_float(values).sum()])[0]) / len(indices)


class _SoftKMeans:
    """Minibatch EM with momentum for the means alone, in coordinates where the variances are 1."""

    def __init__(
        self, samples: Samples, shared: Mixture, generator: np.random.Generator, test_indices: Tensor
    ) -> None:
        self.samples, self.generator, self.test_indices = samples, generator, test_indices
        self.origin = shared.means.mean(0).to(samples.dtype)
        self.scales = shared.structure.variances()[0].rsqrt().to(samples.dtype)
        self.centres = ((shared.means - self.origin) * self.scales).to(samples.dtype)
        self.batch_size = min(len(samples), _BATCH_ROWS_PER_COMPONENT * len(self.centres))

    def fit_means(self) -> Tensor:
        scores: list[float] = []
        velocity, round_count = torch.zeros_like(self.centres), 0
        for _ in range(_MAX_STEPS):
            sums, mass, squares = self._compute_statistics()
            velocity = _MOMENTUM * velocity + (sums - mass[:, None] * self.centres) / (
                mass[:, None] + _MIN_MASS
            )
            self.centres = self.centres + velocity
            scores.append(self._compute_test_score())
            if len(scores) <= _PLATEAU_STEPS or scores[-1] > scores[-1 - _PLATEAU_STEPS] + _PLATEAU_GAIN:
                continue
            round_count += 1
            if round_count > _MAX_RELOCATION_ROUNDS or not self._relocate(mass / mass.mean(), squares / mass):
                break
            scores, velocity = [], torch.zeros_like(velocity)
        return to_widest_float(self.centres) / self.scales + self.origin

    def _score_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaled rows, and their log densities (n, K) up to a term that no centre changes."""
        x = (x - self.origin).mul_(self.scales)
        return x, compute_row_products(x, self.centres, self.centres.square().sum(1) / -2)

    def _compute_test_score(self) -> float:
        return _compute_mean(lambda x: self._score_rows(x)[1].logsumexp(1), self.samples, self.test_indices)

    def _compute_statistics(self) -> list[Tensor]:
        """Return Σ r x, Σ r and Σ r² on a new minibatch."""
        parts = []
        for block, _ in self.samples.iterate_blocks(
            draw_indices(self.generator, len(self.samples), self.batch_size)
        ):
            x, scores = self._score_rows(block)
            r = scores.sub_(scores.amax(1, keepdim=True)).clamp_(min=_MIN_LOG_RESPONSIBILITY).softmax(1)
            parts.append((compute_row_products(r.T, x.T), r.sum(0), r.square().sum(0)))
        return self.samples.process_group.all_reduce_sum(
            [torch.stack(part).sum(0) for part in zip(*parts, strict=True)]
        )

    def _relocate(self, mass: Tensor, purity: Tensor) -> bool:
        """Move redundant centres next to those with the most `mass`, and return whether any moved."""
        masses, purities = mass.tolist(), purity.tolist()
        order = sorted(range(len(masses)), key=masses.__getitem__)
        donors = [k for k in order if masses[k] > _MIN_DONOR_MASS]
        nearest = torch.cdist(self.centres, self.centres).fill_diagonal_(torch.inf).argmin(1).tolist()
        moved: list[int] = []
        for k in order:
            is_redundant = masses[k] < _MAX_REDUNDANT_MASS and purities[k] < _MAX_REDUNDANT_PURITY
            if donors and is_redundant and nearest[k] not in moved:
                donor = self.centres[donors.pop()]
                self.centres[k] = donor.lerp(
                    self.centres[k], _SPLIT_OFFSET / (donor - self.centres[k]).norm()
                )
                moved.append(k)
        return bool(moved)
