"""Learn the inverse kinematics of a two-link arm with a mixture density network, and log it to TensorBoard.

python scripts/examples/mixture_density_network.py --logdir runs/arm

Two pairs of joint angles reach most positions, with the elbow up or down. A regression predicts their mean,
which misses the position, whereas a mixture has a mode at each.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import stm

LINK_LENGTHS = (1.0, 0.8)
POSITION_NOISE = 0.01
BATCH_SIZE, HELD_OUT_SIZE = 256, 2000
LOG_INTERVAL = 50  # in steps


def compute_positions(angles: Tensor) -> Tensor:
    directions = angles.cumsum(-1)
    return torch.stack([directions.cos(), directions.sin()], -2) @ torch.tensor(LINK_LENGTHS)


def draw_examples(count: int) -> tuple[Tensor, Tensor]:
    """Return noisy positions (count, 2) of the arm's tip, and the angles that produced them."""
    shoulder = 2 * torch.rand(count) - 1
    elbow = (1 + torch.rand(count)) * torch.randn(count).sign()  # 1 to 2 radians, to either side
    angles = torch.stack([shoulder, elbow], 1)
    return compute_positions(angles) + POSITION_NOISE * torch.randn(count, 2), angles


def train_model(steps: int, family: str, logdir: Path) -> dict[str, float]:
    torch.manual_seed(0)
    held_out = draw_examples(HELD_OUT_SIZE)
    network = nn.Sequential(
        nn.Linear(2, 64),
        nn.GELU(),
        nn.Linear(64, 64),
        nn.GELU(),
        stm.MixtureHead(64, n_components=4, dim=2, family=family),
    )
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
    with SummaryWriter(logdir) as writer:
        for step in range(1, steps + 1):
            positions, angles = draw_examples(BATCH_SIZE)
            loss = -network(positions).log_prob(angles).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % LOG_INTERVAL == 0 or step == steps:
                metrics = log_metrics(writer, step, network, *held_out)
    return metrics


@torch.no_grad()
def log_metrics(
    writer: SummaryWriter, step: int, network: nn.Module, positions: Tensor, angles: Tensor
) -> dict[str, float]:
    distribution = network(positions)
    samples = distribution.sample()

    def compute_mean_distance(predicted_angles: Tensor) -> float:
        return (compute_positions(predicted_angles) - positions).norm(dim=-1).mean().item()

    metrics = {
        "log_likelihood": distribution.log_prob(angles).mean().item(),
        "distance/sample": compute_mean_distance(samples),
        "distance/mean": compute_mean_distance(distribution.mean),
    }
    for name, value in metrics.items():
        writer.add_scalar(name, value, step)
    writer.add_histogram("sampled_elbow_angle", samples[:, 1], step)
    return metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--family", choices=["student-t", "gaussian"], default="student-t")
    parser.add_argument("--logdir", type=Path, default=Path("runs/arm"))
    print(
        ", ".join(f"{name} {value:.3f}" for name, value in train_model(**vars(parser.parse_args())).items())
    )
