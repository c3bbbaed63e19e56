import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def load_example(name):
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "scripts/examples" / f"{name}.py"))
    )


def test_orthogonal_network_learns_digits_and_stays_orthogonal():
    script = load_example("orthogonal_network")
    training, (images, labels) = script.load_digits()
    network = script.train_model(training, (images, labels), epochs=6, batch_size=128, seed=0)
    assert (network(images).argmax(1) == labels).float().mean() > 0.9
    for weight in (network[0].weight, network[2].weight):
        torch.testing.assert_close(weight @ weight.T, torch.eye(len(weight)), atol=1e-5, rtol=0)


def test_orthogonal_network_reads_mnist_through_torchvision(monkeypatch, tmp_path, capsys):
    images = torch.randint(256, (20, 28, 28), dtype=torch.uint8)
    mnist = Mock(return_value=SimpleNamespace(data=images, targets=torch.arange(20) % 10))
    monkeypatch.setattr("torchvision.datasets.MNIST", mnist)
    load_example("orthogonal_network").main(["--root", str(tmp_path), "--epochs", "1"])
    assert [(call.args, call.kwargs["train"]) for call in mnist.call_args_list] == [
        ((tmp_path,), True),
        ((tmp_path,), False),
    ]
    assert "epoch 1: loss" in capsys.readouterr().out


def test_sparse_nmf_recovers_true_atoms():
    true_atoms = torch.eye(4).repeat_interleave(4, dim=1) / 2
    data = (torch.rand(100, 4) * (torch.rand(100, 4) < 0.4)) @ true_atoms
    codes, atoms = load_example("sparse_nmf").factorise_matrix(data, rank=4, penalty=0.02, steps=150)
    assert (true_atoms @ atoms.T).amax(1).min() > 0.99
    assert codes.min() >= 0 and atoms.min() >= 0 and atoms.norm(dim=1).max() < 1 + 1e-6
    assert (codes == 0).float().mean() > 0.5


def test_sparse_nmf_command_prints_small_error(capsys):
    load_example("sparse_nmf").main(["--steps", "30"])
    assert float(capsys.readouterr().out.split()[2].rstrip(",")) < 0.4


@pytest.mark.parametrize(
    ("name", "option"), [("sparse_nmf", "--rank"), ("orthogonal_network", "--batch-size")]
)
def test_invalid_option_exits_with_message(name, option, capsys):
    with pytest.raises(SystemExit):
        load_example(name).main([option, "0"])
    assert "at least 1" in capsys.readouterr().err


def test_encoder_with_mixture_head_learns_and_logs(tmp_path):
    metrics = load_example("encoder_with_mixture").train_model(10, tmp_path)
    assert metrics["accuracy"] > 0.85 and metrics["auc_against_scrambled"] > 0.9
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("accuracy")) == 10
