"""The loss of one training step of a gate, as a function of tensors that a CUDA graph can replay."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stm.numerics.patch_grids import extract_window
from stm.priors.gate import Gate, PrincipalAxes
from stm.restoration.denoisers.gated import GatedDenoiser
from stm.training.tuning.gate_samples import DenoisingSamples, HQSSamples
from stm.training.tuning.objectives import BatchLoss


def pad_crops(denoiser: GatedDenoiser, crops: Tensor) -> tuple[Tensor, list[range]]:
    """Pad each crop to a tile of the gate's layout. Also return the crop's range along each tile axis."""
    spans = [denoiser.layout.compute_span(0, n, n) for n in crops.shape[2:]]
    interior = [range(-span.start, n - span.start) for span, n in zip(spans, crops.shape[2:], strict=True)]
    return extract_window(crops, spans), interior


def denoise_crops(
    denoiser: GatedDenoiser,
    crops: Tensor,
    level: Tensor,
    noise_powers: Tensor | None = None,
    spectrum_summary: Tensor | None = None,
    scores: list[Tensor] | None = None,
) -> Tensor:
    """Denoise crops in units of their noise's σ, which is `level` (B,) times their contrast."""
    unit = level.view(-1, *[1] * (crops.ndim - 1))
    tiles, interior = pad_crops(denoiser, crops * unit)
    return (
        extract_window(denoiser.denoise_tile(tiles, level, noise_powers, spectrum_summary, scores), interior)
        / unit
    )


class _GatePreparation(nn.Module):
    """`GatedDenoiser.from_gate` as a module, for `torch.func.functional_call`."""

    def __init__(self, gate: Gate) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, axes: PrincipalAxes, network_like: Tensor) -> GatedDenoiser:
        return GatedDenoiser.from_gate(axes, self.gate, network_like)


class GateLoss:
    """Computes the gradient of a batch's loss.

    Args:
        network_like: A tensor with the device and dtype of the gate's network.
        parameters: The gate's parameters, in the order of the flattened gradient.
        denoise: `denoise_crops`, or a compiled equivalent.
    """

    def __init__(
        self,
        gate: Gate,
        axes: PrincipalAxes,
        network_like: Tensor,
        parameters: Sequence[Tensor],
        denoise: Callable[..., Tensor],
    ) -> None:
        self.preparation, self.axes, self.network_like, self.denoise = (
            _GatePreparation(gate),
            axes,
            network_like,
            denoise,
        )
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in self.preparation.named_parameters()
        }
        self.parameters = {names[parameter]: parameter for parameter in parameters}

    @torch.enable_grad()
    def __call__(self, *tensors: Tensor) -> Tensor:
        """Return the result of `BatchLoss.compute_gradient`.

        `tensors` are the fields of `DenoisingSamples`, then optionally those of `HQSSamples`, then optionally
        the weighted teacher probabilities (B, stages, patches, components).
        """
        groups: list[DenoisingSamples | HQSSamples] = []
        for sample_type in (DenoisingSamples, HQSSamples):
            if len(tensors) >= len(sample_type._fields):
                groups.append(sample_type._make(tensors[: len(sample_type._fields)]))
                tensors = tensors[len(sample_type._fields) :]
        inputs = [(group.noisy, group.level, group.spectra, group.error_floor) for group in groups]
        noisy, level, spectra, error_floor = (torch.cat(column) for column in zip(*inputs, strict=True))
        scores: list[Tensor] | None = [] if tensors else None
        # An autograd graph that outlives an earlier call would tie the parameters to that call's stream, and
        # make a capture fail. New leaves have no such history.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.parameters.items()}
        denoiser = torch.func.functional_call(self.preparation, leaves, (self.axes, self.network_like))
        denoised = self.denoise(denoiser, noisy, level, *denoiser.compute_noise_features(spectra), scores)
        parts = denoised.split([len(group.noisy) for group in groups])
        results = [group.compute_errors(part) for group, part in zip(groups, parts, strict=True)]
        errors, mean_penalties = (torch.cat(column) for column in zip(*results, strict=True))
        distillation_loss: Tensor | float = 0.0
        for index, stage_scores in enumerate(scores or ()):
            distillation_loss = distillation_loss + cross_entropy(
                stage_scores, tensors[0][:, index].flatten(0, 1)
            )
        return BatchLoss(errors, error_floor + mean_penalties, distillation_loss).compute_gradient(
            list(leaves.values())
        )
