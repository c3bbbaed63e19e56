"""The fused kernels for diagonal and spherical scatter, at each precision, against float64 formulas."""

from dataclasses import replace
from operator import itemgetter

import pytest
import torch
from torch.testing import assert_close

import stm
from stm.kernels import Statistics, diagonal_variants, dispatch, e_step
from stm.mixtures.structures import Diagonal, Spherical
from tests.kernels.reference import DEVICE, make_random_diagonal_mixture, sample_normal

diagonal = pytest.importorskip("stm.kernels.fused.diagonal")
# The interpreter warns of the NaN by which SPLIT detects overflow.
pytestmark = [pytest.mark.usefixtures("fused"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
HALF, SPLIT, DIRECT = range(3)
# (error of a row's log density, relative error of the statistics)
TOLERANCES = {HALF: (0.02, 5e-3), SPLIT: (1e-3, 3e-4), DIRECT: (1e-3, 3e-4)}


@pytest.fixture
def first_passes(monkeypatch):
    """Enable every precision for small problems, and collect the scores and routing of each first pass."""
    for name in ("MIN_PRODUCT_DIM", "MIN_PRODUCT_WORK", "MIN_HALF_ROWS", "MIN_HALF_COMPONENTS"):
        monkeypatch.setattr(diagonal_variants, name, 1)
    collected, score_rows = [], diagonal.e_step.EStep.score_rows

    def record_result(*arguments, **options):
        collected.append(score_rows(*arguments, **options))
        return collected[-1]

    monkeypatch.setattr(diagonal.e_step.EStep, "score_rows", record_result)
    return collected


def compute_reference(x, mixture, weights=None):
    """(log_joint, statistics) from the n × K × d offsets in float64."""
    dim, nu, variances = mixture.dim, mixture.family.nu, mixture.structure.entries
    offsets = x.double()[:, None] - mixture.means
    distances = (offsets.square() / variances).sum(2)
    scores = mixture.log_weights - variances.log().sum(1) / 2
    if nu is None:
        scores = scores - (distances + dim * torch.log(x.new_tensor(2 * torch.pi).double())) / 2
        u = torch.ones_like(distances)
    else:
        scores = scores + ((nu + dim) / 2).lgamma() - (nu / 2).lgamma() - dim / 2 * (torch.pi * nu).log()
        scores, u = scores - (nu + dim) / 2 * (distances / nu).log1p(), (nu + dim) / (nu + distances)
    weights = x.new_ones(len(x)).double() if weights is None else weights.double()
    r = scores.softmax(1) * weights[:, None]
    weighted = offsets * (r * u)[..., None]
    second = (weighted * offsets).sum(0)
    if isinstance(mixture.structure, Spherical):
        second = second.mean(1, keepdim=True).expand_as(second)
    masses = r.sum(0), (r * u).sum(0), (r * u.log()).sum(0)
    return scores, Statistics(scores.logsumexp(1) @ weights, *masses, weighted.sum(0), second[..., None])


def assert_statistics_close(actual, x, mixture, weights, tolerance):
    """Errors are relative to each component's own mass and variances."""
    scores, expected = compute_reference(x, mixture, weights)
    magnitudes = x.new_ones(len(x)).double() if weights is None else weights.abs().double()
    magnitude_sums, variances = compute_reference(x, mixture, magnitudes)[1], mixture.structure.entries
    assert [(t.shape, t.dtype) for t in actual.tensors()] == [(t.shape, t.dtype) for t in expected.tensors()]
    error = (actual + expected * -1).map(torch.abs)
    min_mass = 1e-30 * magnitudes.max()  # float32 underflows below this
    assert error.log_likelihood <= magnitudes @ (1e-3 + 1e-6 * scores.logsumexp(1).abs())
    assert (error.mass <= tolerance * magnitude_sums.mass + min_mass).all()
    assert (error.scaled_mass <= tolerance * magnitude_sums.scaled_mass + min_mass).all()
    assert (
        error.log_scaled_mass
        <= tolerance * (magnitude_sums.mass + magnitude_sums.log_scaled_mass.abs()) + min_mass
    ).all()
    bound = (
        tolerance * (magnitude_sums.scaled_mass[:, None] + magnitude_sums.second_moments[..., 0] / variances)
        + min_mass
    )
    assert (error.first_moments / variances.sqrt() <= bound).all()
    assert (error.second_moments[..., 0] / variances <= bound).all()


def check_e_step(first_passes, x, mixture, precision, weights=None):
    """Check the selected precision, each row's log density and the statistics. Return the DIRECT rows."""
    actual = diagonal.compute_statistics(x, mixture.components, weights)
    scores, routing = first_passes[-1]
    assert routing.precision.item() == precision
    row_tolerance, tolerance = TOLERANCES[precision]
    log_prob = (scores.peaks + scores.log_totals)[0, : len(x)].double()
    assert_close(log_prob, compute_reference(x, mixture)[0].logsumexp(1), atol=row_tolerance, rtol=1e-6)
    assert_statistics_close(actual, x, mixture, weights, tolerance)
    return routing.direct_rows[0, : routing.direct_count.item()].tolist()


def check_scores(x, mixture):
    expected = compute_reference(x, mixture)[0]
    assert_close(diagonal.compute_log_joint(x, mixture.components).double(), expected, atol=1e-3, rtol=2e-6)
    assert torch.equal(diagonal.predict_labels(x, mixture.components), expected.argmax(1))


@pytest.mark.parametrize(
    ("row_count", "component_count", "dim", "student", "spherical"),
    [(1, 1, 1, False, True), (600, 3, 2, True, False)],
)
def test_small_problems_match_float64(row_count, component_count, dim, student, spherical):
    mixture = make_random_diagonal_mixture(component_count, dim, student, spherical)
    if student:
        mixture.family.nu[0] = 1e6
    x, weights = mixture.sample(row_count).float(), sample_normal(row_count)
    actual = diagonal.compute_statistics(x, mixture.components, weights)
    assert_statistics_close(actual, x, mixture, weights, TOLERANCES[DIRECT][1])
    expected = compute_reference(x, mixture, weights)[1]
    assert_close(actual.tail_statistic, expected.tail_statistic, rtol=1e-3, atol=1e-11)


@pytest.mark.parametrize(
    ("row_count", "component_count", "dim", "student", "spherical", "spread", "precision"),
    [
        (131, 67, 9, False, False, 0.3, HALF),
        (70, 5, 17, True, True, 0.3, HALF),
        (200, 3, 9, True, False, 5, SPLIT),
        # The interpreter needs 10 s for the widest rows.
        (5, 2, 1024 if DEVICE.type == "cuda" else 129, False, True, 0.1, SPLIT),
    ],
)
def test_unaligned_sizes_match_float64(
    first_passes, row_count, component_count, dim, student, spherical, spread, precision
):
    mixture = make_random_diagonal_mixture(component_count, dim, student, spherical, spread)
    x, weights = mixture.sample(row_count).float(), sample_normal(row_count) if student else None
    assert check_e_step(first_passes, x, mixture, precision, weights) == []


def test_scores_and_labels_of_split_and_deferred_rows(first_passes):
    mixture = make_random_diagonal_mixture(19, 3, student=True)
    x = mixture.sample(20).float()
    x[7] *= 1e6
    check_scores(x, mixture)
    assert first_passes[-1][1].direct_count.item() == 1


@pytest.mark.parametrize(("student", "spread", "precision"), [(True, 0.3, HALF), (False, 8, SPLIT)])
def test_outliers_are_deferred(first_passes, student, spread, precision):
    mixture = make_random_diagonal_mixture(3, 4, student, spread=spread)
    x = mixture.sample(140).float()
    x[[0, 64, 139]] = x.new_tensor([[300.0], [-1e5], [1e12]])
    assert check_e_step(first_passes, x, mixture, precision) == [0, 64, 139]


def test_distant_narrow_clusters_select_direct(first_passes):
    mixture = make_random_diagonal_mixture(3, 4, spread=1e5)
    assert len(check_e_step(first_passes, mixture.sample(50).float(), mixture, DIRECT)) == 50


def test_extreme_scales_and_tiny_weights_allow_half(first_passes):
    mixture = make_random_diagonal_mixture(3, 5)
    units = torch.logspace(-12, 12, 5, dtype=torch.float64, device=DEVICE)
    mixture = replace(
        mixture,
        log_weights=units.new_tensor([-torch.inf, 0, -30]),
        means=(mixture.means + 1e3) * units,
        structure=Diagonal(mixture.structure.entries * units**2),
    )
    check_e_step(first_passes, mixture.sample(100).float(), mixture, HALF, 1e-12 * sample_normal(100))


def test_repeated_rows_do_not_bias_the_likelihood(first_passes):
    """Every row has the feature y = 4 + 0.99 · 2⁻⁹, which float16 rounds down by nearly half a unit."""
    means = torch.tensor([[1.0], [-1.0]], dtype=torch.float64, device=DEVICE).expand(2, 8)
    mixture = replace(
        make_random_diagonal_mixture(2, 8), means=means, structure=Diagonal(torch.ones_like(means))
    )
    x = torch.full((20, 8), 2**0.5 * (1 + 0.99 * 2**-11), device=DEVICE)
    check_e_step(first_passes, x, mixture, SPLIT)


def test_each_mixture_of_a_batch_has_its_own_precision(first_passes, monkeypatch):
    monkeypatch.setattr(diagonal.e_step, "MAX_CHUNK_ROWS", 1)
    members = [make_random_diagonal_mixture(2, 2, spread=spread) for spread in (0.3, 1e4)]
    x, weights = torch.stack([member.sample(260).float() for member in members]), sample_normal(260)
    batch = members[0].map(lambda *tensors: torch.stack(tensors), members[1])
    actual = diagonal.compute_statistics(x, batch.components, weights)
    assert len(first_passes) == 2 and first_passes[0][1].precision.tolist() == [HALF, DIRECT]
    for index, member in enumerate(members):
        assert_statistics_close(actual.map(itemgetter(index)), x[index], member, weights, TOLERANCES[HALF][1])


def test_mixture_fitted_to_patches_selects_split(first_passes, monkeypatch):
    image = stm.images.sample().to(DEVICE)
    x = image.mean(-3).squeeze().unfold(0, 3, 23).unfold(1, 3, 23).reshape(-1, 9)[:200]
    x = x - x.mean(1, keepdim=True)
    model = stm.StudentTMixture(4, 9, structure="diag")
    monkeypatch.setattr(dispatch, "_chosen", "torch")  # the interpreter is too slow for a whole fit
    stm.fit(model, x.cpu(), "em", max_iter=5)
    check_e_step(first_passes, x, model.mixture().detach().to_device(DEVICE), SPLIT)


def test_verification_sample_selects_same_precision(first_passes, monkeypatch):
    monkeypatch.setattr(diagonal_variants, "MIN_HALF_ROWS", 230)
    overrides = {
        "_chosen": "auto",
        "_AUTO_DEVICE_TYPES": (DEVICE.type,),
        "_verified": set(),
        "_fallbacks": {},
    }
    for name, value in overrides.items():
        monkeypatch.setattr(dispatch, name, value)
    mixture = make_random_diagonal_mixture(2, 3, spherical=True)
    x = mixture.sample(250).float()
    expected = compute_reference(x, mixture)[0].logsumexp(1)
    assert_close(mixture.log_prob(x).double(), expected, atol=TOLERANCES[HALF][0], rtol=0)
    assert [routing.precision.item() for _, routing in first_passes] == [HALF, HALF]
    assert dispatch.get_fallbacks(x.device) == {}


def test_torch_spherical_moments_match_float64():
    mixture = make_random_diagonal_mixture(3, 5, student=True, spherical=True)
    x = mixture.sample(50)
    assert_statistics_close(
        e_step.compute_statistics(x, mixture.components, None, []), x, mixture, None, 1e-9
    )
