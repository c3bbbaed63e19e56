"""Train a digit classifier whose hidden layers have orthonormal weights, with iSPRING.

python scripts/examples/orthogonal_network.py                 # MNIST, downloaded to ./data
python scripts/examples/orthogonal_network.py --data digits   # scikit-learn's 8×8 digits, offline
"""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stm.optim import ISPRING
from stm.optim.prox import Orthogonal

Split = tuple[Tensor, Tensor]  # Flat images in [0, 1] and their labels.


def load_mnist(root: Path) -> tuple[Split, Split]:
    from torchvision.datasets import MNIST

    def load_split(train: bool) -> Split:
        data = MNIST(root, train=train, download=True)
        return data.data.flatten(1) / 255, data.targets

    return load_split(train=True), load_split(train=False)


def load_digits() -> tuple[Split, Split]:
    from sklearn import datasets

    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def compute_orthogonality_error(weight: Tensor) -> float:
    """Return the largest distance of a singular value from 1."""
    return float((torch.linalg.svdvals(weight.detach()) - 1).abs().max())


def train_model(training: Split, test: Split, epochs: int, batch_size: int, seed: int) -> nn.Module:
    (images, labels), (test_images, test_labels) = training, test
    torch.manual_seed(seed)
    first_layer, second_layer, head = nn.Linear(images.shape[1], 64), nn.Linear(64, 32), nn.Linear(32, 10)
    network = nn.Sequential(first_layer, nn.ELU(), second_layer, nn.ELU(), head)
    constrained_weights = [nn.init.orthogonal_(layer.weight) for layer in (first_layer, second_layer)]
    blocks: list[dict] = [
        {"params": constrained_weights, "prox": Orthogonal()},
        {"params": [first_layer.bias, second_layer.bias, *head.parameters()]},
    ]
    optimizer = ISPRING(blocks, n_samples=len(images), batch_size=batch_size, seed=seed)

    for epoch in range(1, epochs + 1):
        for _ in range(math.ceil(len(images) / batch_size)):
            optimizer.step(lambda batch: cross_entropy(network(images[batch]), labels[batch]))
        with torch.no_grad():
            loss = cross_entropy(network(images), labels)
            accuracy = (network(test_images).argmax(1) == test_labels).float().mean()
        error = max(map(compute_orthogonality_error, constrained_weights))
        print(
            f"epoch {epoch}: loss {loss:.4f}, test accuracy {accuracy:.1%}, orthogonality error {error:.0e}"
        )
    return network


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", choices=["mnist", "digits"], default="mnist")
    parser.add_argument("--root", type=Path, default=Path("data"), help="the directory of the MNIST download")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.batch_size < 1 or args.epochs < 1:
        parser.error(f"--epochs and --batch-size must be at least 1, got {args.epochs} and {args.batch_size}")
    training, test = load_mnist(args.root) if args.data == "mnist" else load_digits()
    train_model(training, test, args.epochs, args.batch_size, args.seed)


if __name__ == "__main__":
    main()
