"""Scoring and statistics on both paths, against dense float64 formulas."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from stm import kernels
from stm.mixtures.mixture import Mixture
from stm.mixtures.scatter import Full
from tests.kernels import reference
from tests.kernels.reference import DEVICE, make_random_mixture, sample_normal

pytestmark = pytest.mark.usefixtures("backend")
for_each_family = pytest.mark.parametrize("student", [False, True], ids=["gaussian", "student"])


def check_scores(x, mixture):
    actual = kernels.compute_log_joint(x, mixture.components)
    expected = reference.compute_log_joint(x, mixture)
    assert_close(actual.double(), expected, atol=1e-3, rtol=2e-5)
    assert_close(
        kernels.compute_log_prob(x, mixture.components).double(), expected.logsumexp(1), atol=1e-3, rtol=2e-5
    )


def check_statistics(x, mixture, weights=None, tolerance=3e-4):
    """Errors are whitened and relative to each component's mass, so narrow and light components count."""
    actual = kernels.compute_statistics(x, mixture.components, weights)
    expected = reference.compute_statistics(x, mixture, weights)
    magnitude_sums = reference.compute_statistics(x, mixture, None if weights is None else weights.abs())
    error, whiteners = actual + expected * -1, mixture.components.whiteners
    assert all(t.dtype == torch.float64 for t in actual.tensors())
    assert error.log_likelihood.abs() <= tolerance * len(x) + 1e-6 * magnitude_sums.log_likelihood.abs()
    assert (error.mass.abs() <= tolerance * magnitude_sums.mass).all()
    assert (error.scaled_mass.abs() <= tolerance * magnitude_sums.scaled_mass).all()
    assert (
        error.log_scaled_mass.abs()
        <= tolerance * (magnitude_sums.mass + magnitude_sums.log_scaled_mass.abs())
    ).all()
    bound = tolerance * (
        magnitude_sums.scaled_mass + (whiteners @ magnitude_sums.second_moments @ whiteners.mT).amax((1, 2))
    )
    assert ((whiteners @ error.first_moments[..., None]).abs().amax((1, 2)) <= bound).all()
    assert ((whiteners @ error.second_moments @ whiteners.mT).abs().amax((1, 2)) <= bound).all()


@pytest.mark.parametrize(
    ("row_count", "component_count", "dim", "student"),
    [
        (1, 1, 1, True),
        (131, 3, 17, False),
        (70, 5, 63, True),
        (33, 2, 65, False),
        (9, 2, 128, True),
        (5, 1, 320, False),
    ],
)
def test_unaligned_sizes_match_float64(row_count, component_count, dim, student):
    mixture = make_random_mixture(component_count, dim, student)
    x = mixture.sample(row_count).float()
    expected = reference.compute_log_joint(x, mixture)
    check_scores(x, mixture)
    assert_close(
        kernels.compute_log_prob(x, mixture.components).double(), expected.logsumexp(1), atol=1e-3, rtol=0
    )
    assert torch.equal(kernels.predict_labels(x, mixture.components), expected.argmax(1))
    check_statistics(x, mixture, sample_normal(row_count))


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(2, 40), st.integers(-12, 12), st.booleans())
def test_log_prob_is_accurate_at_any_column_scale(dim, decades, student):
    mixture = make_random_mixture(2, dim, student)
    units = torch.logspace(-6, decades, dim, dtype=torch.float64, device=DEVICE)
    x, mixture = mixture.sample(20), replace(mixture, means=torch.zeros_like(mixture.means))
    scaled = replace(mixture, structure=Full(mixture.scatter * units * units[:, None]))
    actual = kernels.compute_log_prob((x * units).float(), scaled.components) + units.log().sum()
    assert_close(actual.double(), reference.compute_log_joint(x, mixture).logsumexp(1), atol=1e-3, rtol=1e-5)


@for_each_family
@pytest.mark.parametrize(
    ("offset", "spread", "width"), [(1e4, 1, 1), (0, 1e3, 1e-2)], ids=["offset", "tight"]
)
def test_large_means_keep_accuracy(student, offset, spread, width):
    mixture = make_random_mixture(3, 9, student, spread)
    mixture = replace(
        mixture, means=(mixture.means + offset).float().double(), structure=Full(mixture.scatter * width**2)
    )
    x = mixture.sample(100).float()
    check_scores(x, mixture)
    check_statistics(x, mixture)


def test_ill_conditioned_component_keeps_smallest_eigenvalue():
    rotation = torch.linalg.qr(sample_normal(6, 6).double()).Q
    scatter = rotation * torch.logspace(0, -7, 6, dtype=torch.float64, device=DEVICE) @ rotation.T
    mixture = replace(make_random_mixture(1, 6, False), structure=Full(scatter[None]))
    check_statistics(mixture.sample(100).float(), mixture, tolerance=1e-3)


def test_outliers_beyond_float16_range_keep_accuracy():
    mixture = make_random_mixture(2, 5, True)
    x = sample_normal(40, 5) * torch.logspace(0, 12, 40, device=DEVICE)[:, None]
    check_scores(x, mixture)
    check_statistics(x, mixture)


def test_large_nu_keeps_accuracy():
    mixture = make_random_mixture(2, 7, True)
    mixture = replace(mixture, family=mixture.family.map(lambda nu: torch.full_like(nu, 1e6)))
    x = mixture.sample(60).float()
    check_scores(x, mixture)
    check_statistics(x, mixture)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@for_each_family
def test_tiny_and_zero_mixing_weights_keep_accuracy(student):
    mixture = make_random_mixture(3, 4, student)
    log_weights = torch.tensor([-torch.inf, 0, -25]).to(mixture.means)
    x, mixture = mixture.sample(50).float(), replace(mixture, log_weights=log_weights)
    check_scores(x, mixture)
    check_statistics(x, mixture)


def test_rows_in_several_chunks_and_segments(backend, monkeypatch):
    if backend != "torch":
        monkeypatch.setattr("stm.kernels.fused.distance_tables.MAX_SEGMENT_LENGTH", 60)
        monkeypatch.setattr("stm.kernels.fused.distance_tables.SCAN_BLOCK_ROWS", 32)
        monkeypatch.setattr("stm.kernels.fused.scoring.MAX_TABLE_ENTRIES", 300)
    mixture = make_random_mixture(2, 3, True, spread=30)
    check_statistics(mixture.sample(200).float(), mixture, sample_normal(400)[::2])


def test_second_moment_buffers_are_bounded(backend, monkeypatch):
    if backend != "torch":
        monkeypatch.setattr("stm.kernels.fused.distance_tables.MAX_SEGMENT_LENGTH", 16)
        monkeypatch.setattr("stm.kernels.fused.moments.MAX_SUM_ENTRIES", 1024)
    mixture = make_random_mixture(2, 3, True)
    x = mixture.sample(200).float()
    with torch.profiler.profile(record_shapes=True) as profile:
        check_statistics(x, mixture)
    summed = [event.input_shapes[0] for event in profile.events() if event.name == "aten::sum"]
    assert summed and max(map(math.prod, summed)) <= 2048


def test_strided_and_empty_inputs():
    mixture = make_random_mixture(2, 5, True)
    for x in (
        sample_normal(5, 20).T,
        sample_normal(20, 9)[::2, 1:6],
        sample_normal(1, 5).expand(3, 5),
        sample_normal(0, 5),
    ):
        check_scores(x, mixture)
    assert not kernels.compute_statistics(sample_normal(0, 5), mixture.components).second_moments.any()


def test_offsets_beyond_32_bits(tmp_path):
    stride, mixture = 2**30 + 1, make_random_mixture(1, 3, False)
    element_count = 2 * stride + 3
    if DEVICE.type == "cpu":  # a sparse file, of which three pages are touched
        memory = torch.from_file(str(tmp_path / "rows"), shared=True, size=element_count)
        (tmp_path / "rows").unlink()
    else:
        memory = torch.empty(element_count, device=DEVICE)
    x = memory.as_strided((3, 3), (stride, 1)).copy_(sample_normal(3, 3))
    check_scores(x, mixture)
    check_statistics(x, mixture)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@for_each_family
def test_nan_affects_only_its_row(student):
    x = sample_normal(4, 5)
    x[2, 1] = torch.nan
    actual = kernels.compute_log_prob(x, make_random_mixture(2, 5, student).components)
    assert actual.isnan().tolist() == [False, False, True, False]


def test_gradients_of_log_prob():
    parameters = [t.requires_grad_() for t in make_random_mixture(2, 4, True).tensors()]
    x, upstream = sample_normal(30, 4), sample_normal(30)
    actual = torch.autograd.grad(Mixture.from_dense(*parameters).log_prob(x) @ upstream, parameters)
    expected = (
        reference.compute_log_joint(x, Mixture.from_dense(*parameters)).logsumexp(1) @ upstream.double()
    )
    assert_close(actual, torch.autograd.grad(expected, parameters), atol=1e-4, rtol=1e-4)
