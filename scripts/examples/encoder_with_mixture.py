"""Train a digit encoder with a Student-t mixture as its head, and log it to TensorBoard.

python scripts/examples/encoder_with_mixture.py --logdir runs/encoder

Adam trains the encoder, so that component k is responsible for digit k. iSPRING keeps the mixture fitted to
the codes, whose density then distinguishes digits from outliers.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import stm

CODE_DIM = 8
BATCH_SIZE = 256


def train_model(epochs: int, logdir: Path) -> dict[str, float]:
    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    pixels, is_held_out = pixels.float() / 16, torch.arange(len(digits)) % 5 == 0
    x, y = pixels[~is_held_out], digits[~is_held_out]

    encoder = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, CODE_DIM))
    head = stm.StudentTMixture(10, CODE_DIM, structure="tied", nu=8.0)
    with torch.no_grad():
        head.means.copy_(torch.stack([encoder(x[y == k]).mean(0) for k in range(10)]))
        stm.initialise(head, encoder(x))  # Preset means are kept.

    adam = torch.optim.Adam(encoder.parameters(), 1e-3)
    # The codes are non-stationary, so the step size must not decay.
    ispring = stm.optim.ISPRING(head.blocks(decay=None), batch_size=BATCH_SIZE)
    with SummaryWriter(logdir) as writer:
        for epoch in range(epochs):
            for images, labels in DataLoader(TensorDataset(x, y), BATCH_SIZE, shuffle=True):
                codes = encoder(images)
                loss = nn.functional.nll_loss(head.predict_log_proba(codes), labels)
                adam.zero_grad()
                loss.backward()
                adam.step()
                ispring.step(lambda codes=codes: -head.log_prob(codes.detach()).mean())

            metrics = compute_metrics(encoder, head, pixels[is_held_out], digits[is_held_out])
            for name, value in metrics.items():
                writer.add_scalar(name, value, epoch)
            writer.add_histogram("weights", head.weights, epoch)
    return metrics


@torch.no_grad()
def compute_metrics(
    encoder: nn.Module, head: stm.StudentTMixture, x: torch.Tensor, y: torch.Tensor
) -> dict[str, float]:
    digit_scores, scrambled_scores = head(encoder(x)), head(encoder(x[:, torch.randperm(64)]))
    return {
        "accuracy": (head.predict(encoder(x)) == y).float().mean().item(),
        "log_likelihood": digit_scores.mean().item(),
        "auc_against_scrambled": roc_auc_score(
            [1] * len(x) + [0] * len(x), torch.cat([digit_scores, scrambled_scores])
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--logdir", type=Path, default=Path("runs/encoder"))
    print(
        ", ".join(f"{name} {value:.3f}" for name, value in train_model(**vars(parser.parse_args())).items())
    )
