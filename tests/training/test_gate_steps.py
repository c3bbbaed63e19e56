"""A gate's training step as it runs on a GPU: long chunks, graph replay, and gather-only gradients."""

import pytest
import torch

import stm
from stm.kernels import WienerFilterBank, graphs, wiener
from stm.training.tuning.gate_objective import GateObjective
from stm.training.tuning.optimizers import ScheduledAdam, ScheduledMuonAdam
from tests.helpers import fit_small_prior, load_photo


def test_resuming_inside_a_chunk_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(GateObjective, "_get_chunk_length", lambda *_: 20)

    def tune_prior(**options):
        prior = fit_small_prior()
        stm.tune(prior, load_photo(32), max_iter=14, batch_size=3, sigma=0, **options)
        return prior.state_dict()

    tune_prior(checkpoint=tmp_path / "run", callbacks=[lambda *_: True])
    torch.testing.assert_close(tune_prior(checkpoint=tmp_path / "run"), tune_prior(), rtol=0, atol=0)


@pytest.mark.parametrize("has_residual", [False, True])
def test_gather_only_gradients_match_default_gradients(monkeypatch, has_residual):
    shapes = (90, 9), (90, 5), (90, 4), (5, 9, 4), (5, 4), (4,), (3, 5, 4), (90, 1)
    inputs = [(torch.rand(shape, dtype=torch.float64) + 0.1).requires_grad_() for shape in shapes]
    rows, scores, signal_scales, *bank, noise, residual_gain = inputs

    def compute_output_and_gradients():
        removed = wiener.shrink_patches(
            rows,
            scores,
            signal_scales,
            WienerFilterBank(*bank),
            noise,
            residual_gain if has_residual else None,
        )
        return removed, torch.autograd.grad(removed.sin().sum(), inputs, materialize_grads=True)

    expected = compute_output_and_gradients()
    monkeypatch.setattr(wiener, "_prefers_gathers", lambda _: True)
    torch.testing.assert_close(compute_output_and_gradients(), expected)


def test_non_finite_gradient_leaves_parameters_finite():
    matrix, *others = parameters = [torch.randn(4, 4, requires_grad=True) for _ in range(4)]
    adam_parameters = list(zip(others, (1.0, 3.0, 1.0), strict=True))
    optimizer = ScheduledMuonAdam([matrix], adam_parameters, lr=0.1, step_count=10, weight_decay=0.01)
    optimizer.step(0, torch.randn(64).index_fill_(0, torch.tensor(5), torch.nan))
    assert all(parameter.isfinite().all() for parameter in parameters)


def test_optimizer_state_of_other_shape_raises_value_error():
    saved, optimizer = (ScheduledAdam([torch.zeros(n, requires_grad=True)], 0.1, 10) for n in (2, 3))
    saved.step(0, torch.ones(2))
    with pytest.raises(ValueError, match=r"exp_avg of shape \(2,\) for a parameter of shape \(3,\)"):
        optimizer.load_state_dict(saved.state_dict())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA graphs")
def test_replayed_steps_match_eager_steps(monkeypatch):
    def tune_prior():
        graphs.forget()
        result = stm.tune(fit_small_prior().cuda(), load_photo(64), max_iter=30, batch_size=4, sigma=0)
        return [record.psnr for record in result.history]

    replayed_psnrs = tune_prior()
    assert sum(len(pool.graphs) for pool in graphs._pools.values()) >= 3  # two losses and the update
    monkeypatch.setattr(graphs, "_get_replay_stream", lambda _: None)
    assert replayed_psnrs == pytest.approx(tune_prior(), abs=0.05)
