import torch

from stm.training.tuning.muon import Muon


def test_updates_match_torch_muon():
    initial_values = [torch.randn(shape) for shape in ((8, 24), (20, 6), (8, 24))]
    actual_parameters, expected_parameters = (
        [t.clone().requires_grad_() for t in initial_values] for _ in range(2)
    )
    optimizers = (
        Muon(actual_parameters, weight_decay=0.3),
        torch.optim.Muon(expected_parameters, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(5):
        for actual, expected in zip(actual_parameters, expected_parameters, strict=True):
            actual.grad = expected.grad = torch.randn_like(actual)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    for initial, actual, expected in zip(initial_values, actual_parameters, expected_parameters, strict=True):
        assert (actual - expected).norm() < 0.02 * (expected - initial).norm()  # torch uses bfloat16
