"""Factorise scikit-learn's 8×8 digits into sparse non-negative codes and parts, with iPALM.

Minimises ½‖X − CP‖² + λ‖C‖₁ over C ≥ 0 and P ≥ 0. The rows of P stay in the unit ball,
since otherwise shrinking C and growing P would make the penalty arbitrarily small.
"""

import argparse

import torch
from torch import Tensor

from stm.optim import IPALM
from stm.optim.prox import L1, Ball


def project_onto_nonnegative_ball(x: Tensor, step: Tensor) -> Tensor:
    """Project onto the non-negative cone, then onto the unit ball, which projects onto their intersection."""
    return Ball(dim=1)(x.clamp(min=0), step)


def factorise_matrix(
    data: Tensor, rank: int, penalty: float, steps: int, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the codes C, (n, rank), and parts P, (rank, d), of `data` X, (n, d), for λ = `penalty`."""
    generator = torch.Generator().manual_seed(seed)
    codes = data.new_zeros(len(data), rank).requires_grad_()
    parts = torch.rand(rank, data.shape[1], generator=generator).to(data)
    parts = (parts / parts.norm(dim=1, keepdim=True)).requires_grad_()
    optimizer = IPALM(
        [
            {"params": [codes], "prox": L1(penalty, nonnegative=True)},
            {"params": [parts], "prox": project_onto_nonnegative_ball},
        ]
    )
    for _ in range(steps):
        optimizer.step(lambda: (data - codes @ parts).square().sum() / 2)
    return codes.detach(), parts.detach()


def main(argv: list[str] | None = None) -> None:
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rank", type=int, default=25)
    parser.add_argument("--penalty", type=float, default=0.2, help="λ")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)
    if args.rank < 1 or args.steps < 1 or not args.penalty >= 0:
        parser.error(
            "--rank and --steps must be at least 1, and --penalty at least 0, "
            f"got {args.rank}, {args.steps} and {args.penalty}"
        )

    data = torch.tensor(load_digits().data).float() / 16
    codes, parts = factorise_matrix(data, args.rank, args.penalty, args.steps)
    error = (data - codes @ parts).norm() / data.norm()
    print(f"relative error {error:.3f}, zero codes {(codes == 0).float().mean():.1%}")


if __name__ == "__main__":
    main()
