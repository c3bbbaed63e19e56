"""Every operator compared with its dense matrix."""

from types import SimpleNamespace

import pytest
import torch

from stm.operators import Blur, Downsample, Identity, Mask, Operator, as_operator, gaussian_kernel

IMAGE_SHAPE, VOLUME_SHAPE = (2, 12, 6), (1, 6, 4, 6)


def draw_uniform(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def create_external_operator(gain):
    matrix = gain * (draw_uniform(50, 144) - 0.4)
    return as_operator(
        SimpleNamespace(
            A=lambda x: x.flatten(1) @ matrix.T.to(x),
            A_adjoint=lambda y: (y @ matrix.to(y)).reshape(-1, *IMAGE_SHAPE),
        )
    )


CASES = {
    "identity": (Identity(), IMAGE_SHAPE),
    "mask": (Mask(draw_uniform(12, 6) > 0.5), IMAGE_SHAPE),
    "mask-3d": (Mask((draw_uniform(6, 4, 6) > 0.5).float()), VOLUME_SHAPE),
    "blur-symmetric": (Blur(gaussian_kernel(0.6)), IMAGE_SHAPE),
    "blur-oversized": (Blur(draw_uniform(3, 15)), IMAGE_SHAPE),
    "blur-oversized-periodic": (Blur(draw_uniform(3, 15), "periodic"), IMAGE_SHAPE),
    "mask-after-blur": (Mask(draw_uniform(10, 5) > 0.3) @ Blur(draw_uniform(3, 2), "valid"), IMAGE_SHAPE),
    "blur-after-downsample": (Blur(draw_uniform(3, 2), "valid") @ Downsample(2), IMAGE_SHAPE),
    "external": (create_external_operator(0.3), IMAGE_SHAPE),
}
for boundary in ("reflect", "periodic", "valid"):
    CASES[f"blur-{boundary}"] = Blur(draw_uniform(4, 3), boundary), (2, 11, 7)
    CASES[f"blur-{boundary}-3d"] = Blur(draw_uniform(3, 2, 3), boundary), VOLUME_SHAPE
    CASES[f"blur-{boundary}-slices"] = Blur(draw_uniform(2, 3), boundary), VOLUME_SHAPE
for sampling in ("bicubic", "stride", "fourier"):
    CASES[f"{sampling}-1"] = Downsample(1, sampling, 0.5), IMAGE_SHAPE
    CASES[f"{sampling}-3"] = Downsample(3, sampling, 1.0), IMAGE_SHAPE
    CASES[f"{sampling}-3d"] = Downsample(2, sampling), VOLUME_SHAPE


@pytest.fixture(params=CASES)
def operator_case(request):
    operator, shape = CASES[request.param]
    x = torch.rand(3, *shape, dtype=torch.float64)
    return operator, x, torch.rand_like(operator.A(x))


def build_dense_matrix(operator, x):
    return operator.A(torch.eye(x[0].numel(), dtype=x.dtype).reshape(-1, *x.shape[1:])).flatten(1).T


def broadcast_per_image(values, x):
    return torch.tensor(values, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - 1))


def test_adjoint_is_the_transpose(operator_case):
    operator, x, y = operator_case
    torch.testing.assert_close(
        operator.A_adjoint(y).flatten(1), y.flatten(1) @ build_dense_matrix(operator, x)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-4), (torch.float32, 2e-2)])
def test_solve_matches_a_dense_solve(operator_case, dtype, tolerance):
    operator, z, y = operator_case
    rho = broadcast_per_image([1e-6 if dtype == torch.float64 else 1e-3, 0.1, 1e3], z)
    matrix = build_dense_matrix(operator, z)
    x = operator.solve(y.to(dtype), z.to(dtype), rho.to(dtype))
    assert x.dtype == dtype
    for x_i, y_i, z_i, rho_i in zip(x, y, z, rho.flatten(), strict=True):
        normal = matrix.T @ matrix + rho_i * torch.eye(z_i.numel())
        expected = torch.linalg.solve(normal, matrix.T @ y_i.flatten() + rho_i * z_i.flatten())
        assert (x_i.flatten() - expected).norm() < tolerance * expected.norm()


def test_batched_results_equal_per_image_results(operator_case):
    operator, z, y = operator_case
    y[0], z[0] = 0, 0
    y[1] *= 1000
    rho = broadcast_per_image([1.0, 0.01, 10.0], z)
    per_image_results = [operator.solve(y[[i]], z[[i]], rho[[i]]) for i in range(3)]
    torch.testing.assert_close(operator.solve(y, z, rho), torch.cat(per_image_results), atol=1e-3, rtol=1e-6)
    per_image_results = [operator.guess(y[[i]]) for i in range(3)]
    torch.testing.assert_close(operator.guess(y), torch.cat(per_image_results), atol=1e-2, rtol=1e-5)


def test_solve_is_differentiable(operator_case):
    operator, z, y = operator_case
    rho = broadcast_per_image([0.05, 0.3, 2.0], z)
    with torch.inference_mode():
        operator.solve(y, z, rho)  # Tensors cached in inference mode must be usable by autograd.
    inputs = [t.requires_grad_() for t in (y, z, rho)]
    assert torch.autograd.gradcheck(operator.solve, inputs, eps=1e-4, atol=1e-4, fast_mode=True)


def test_guess_recovers_a_constant(operator_case):
    operator, x, _ = operator_case
    constant = torch.full_like(x, 0.7)
    torch.testing.assert_close(operator.guess(operator.A(constant)), constant, atol=1e-4, rtol=0)


def test_norm_is_the_largest_singular_value(operator_case):
    operator, x, _ = operator_case
    assert operator.norm(x) == pytest.approx(
        torch.linalg.matrix_norm(build_dense_matrix(operator, x), 2).item(), rel=0.02
    )


@pytest.mark.parametrize("gain", [1e-8, 1e8])
def test_external_operator_guess_is_invariant_to_gain(gain):
    x = torch.rand(1, *IMAGE_SHAPE)
    unit, scaled = create_external_operator(1), create_external_operator(gain)
    torch.testing.assert_close(scaled.guess(scaled.A(x)), unit.guess(unit.A(x)), atol=0.02, rtol=0)


@pytest.mark.parametrize("side_lobe", [0.2, 0.0, -0.2])
def test_blur_spreads_light_as_probing_finds(side_lobe):
    blur, y = Blur(torch.tensor([[side_lobe, 1.0, side_lobe]])), torch.rand(1, 1, 64, 64)
    assert blur.spreads_light(y) == Operator.spreads_light(blur, y) == (side_lobe >= 0)
