"""Super-resolution by a joint mixture: the conditional mean of the detail given a low-resolution patch."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from stm.images import to_grey
from stm.kernels import PatchScorer, score_rows
from stm.kernels.graphs import run_with_cuda_graph
from stm.mixtures.mixture import Mixture
from stm.numerics.linalg import compute_row_products, use_full_precision
from stm.numerics.patch_grids import PatchGrid
from stm.priors.joint_model import ExpertTuning, JointModel
from stm.restoration.tiling import ALL_ORIENTATIONS, PatchLayout, apply_tiled, average_over_orientations

# Saved tunings are corrections to the values in this block. Changing one changes their results.
_WINDOW_DECAY = 0.06  # of the Gaussian overlap-add window, per squared high-resolution pixel
_MIN_WINDOW_WEIGHT = 1e-6  # keeps each pixel's total weight positive at large scales
_SHARPNESS = 0.5  # inverse temperature of the softmax over components
_MIN_LOGIT = -30  # relative to the largest; keeps the softmax weights out of the subnormal range
_BACK_PROJECTION_PENALTY = 0.02  # ρ of the data step, times the pixel count ratio scale**ndim
# Factors on the learned corrections, which set their relative learning rates.
_WHITENER_GAIN, _BIAS_GAIN, _SLOPE_GAIN = 0.15, 2, 0.15


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of experts: one linear prediction of a patch's central detail per component.

    The mixing weights of a colour image come from its luma, which keeps the channels' edges aligned.
    """

    scorer: PatchScorer
    slopes: Tensor  # (K, outputs, d)
    window: Tensor  # (K, outputs)
    layout: PatchLayout
    centre_size: int  # the side of the predicted part
    sharpness: Tensor | None  # None selects only the most likely component

    @classmethod
    def from_mixture(
        cls, input_mixture: Mixture, slopes: Tensor, basis: Tensor, size: int, joint: JointModel, like: Tensor
    ) -> Experts:
        side = joint.centre_size * joint.scale
        window_1d = torch.exp(-_WINDOW_DECAY * (torch.arange(side, device="cpu") - (side - 1) / 2) ** 2)
        window = (
            reduce(torch.kron, [window_1d] * joint.ndim)
            .clamp(min=_MIN_WINDOW_WEIGHT)
            .to(like)
            .expand(len(slopes), -1)
        )
        components = input_mixture.components
        bias, frame, block = (t.to(like) for t in (components.bias, basis, components.whiteners))
        scorer = PatchScorer(
            components.family.to(like), bias, frame, block, like.new_empty(len(bias), 0), None
        )
        layout = PatchLayout(
            size * joint.scale, joint.scale, neighbour_radius=(joint.centre_size - size) // 2
        )
        return cls(scorer, slopes.to(like), window, layout, side, like.new_full((), _SHARPNESS))

    def apply_tuning(self, tuning: ExpertTuning) -> Experts:
        """Return a copy with `tuning`'s corrections. They act on whitened inputs, so their scales match."""
        like, whiteners = self.slopes, self.scorer.block
        whitener_change = _WHITENER_GAIN * tuning.gate.to(like).triu().mT
        log_det_change = whitener_change.diagonal(dim1=1, dim2=2).sum(1)  # to first order
        bias = self.scorer.bias + _BIAS_GAIN * tuning.bias.to(like) + log_det_change
        input_scale = torch.linalg.vector_norm(whiteners, dim=2).square().mean(1).rsqrt()[:, None, None]
        slope_change = tuning.slopes.to(like) + tuning.shared_slopes.to(like)
        return replace(
            self,
            scorer=replace(self.scorer, bias=bias, block=whiteners + whitener_change @ whiteners),
            slopes=self.slopes + _SLOPE_GAIN * input_scale * slope_change @ whiteners,
            window=self.window * tuning.window.to(like).exp(),
            sharpness=_SHARPNESS * tuning.log_sharpness.to(like).exp(),
        )

    def __call__(self, image: Tensor) -> Tensor:
        """Return the detail to add to `image` (B, 1 or 3, ...), which is on the high-resolution grid."""
        elements_per_patch = max(self.slopes[0].numel(), self.scorer.frame.shape[1] * image.shape[1])
        return apply_tiled(self._predict_tile, image, self.layout, elements_per_patch, self.slopes.device)

    def _predict_tile(self, image: Tensor, grid: PatchGrid) -> Tensor:
        frame = self.scorer.frame
        with use_full_precision(image.device):
            rows = compute_row_products(grid.extract_patches(image).view(-1, frame.shape[1]), frame)
            rows = rows.view(-1, image.shape[1], len(frame))
            scores = score_rows(to_grey(rows[..., None])[:, 0, :, 0], self.scorer)
            if self.sharpness is None:
                weights = one_hot(scores.argmax(1), scores.shape[1]).to(scores)
            else:
                logits = self.sharpness * (scores - scores.detach().amax(1, keepdim=True))
                weights = logits.clamp(min=_MIN_LOGIT).softmax(1)
            slopes = compute_row_products(weights, self.slopes.flatten(1).T).view(
                len(rows), *self.slopes.shape[1:]
            )
            window = compute_row_products(weights, self.window.T)
            detail = torch.stack(
                [(slopes * channel[:, None]).sum(2) * window for channel in rows.unbind(1)], 1
            )
        margin = (grid.size - self.centre_size) // 2
        centre_grid = PatchGrid(
            (*grid.shape[:2], *[n - 2 * margin for n in grid.shape[2:]]), self.centre_size, grid.stride
        )
        return pad(
            centre_grid.overlap_add(detail) / centre_grid.overlap_add(window),
            [margin] * 2 * len(grid.patch_counts),
        )


@dataclass(frozen=True)
class JointUpscaler:
    """The factorised form of a joint model, for images in the model's units."""

    joint: JointModel
    first_stage: Experts
    second_stage: Experts | None = None

    @classmethod
    def from_untuned_model(cls, joint: JointModel, like: Tensor) -> JointUpscaler:
        """Build the upscaler without corrections. A tuned model's second stage has zero slopes."""
        mixture, low = joint.model.mixture(), slice(joint.low_dim)
        first_stage = Experts.from_mixture(
            mixture.marginal(low),
            mixture.compute_regression(low)[0],
            joint.low_basis(),
            joint.size,
            joint,
            like,
        )
        if (tuning := joint.tuning) is None:
            return cls(joint, first_stage)
        zero_slopes = torch.zeros_like(tuning.second_stage.slopes)
        return cls(
            joint,
            first_stage,
            Experts.from_mixture(
                tuning.gating_mixture.mixture(),
                zero_slopes,
                tuning.build_gating_basis(),
                tuning.size,
                joint,
                like,
            ),
        )

    def apply_tuning(self) -> JointUpscaler:
        if (tuning := self.joint.tuning) is None or self.second_stage is None:
            return self
        return JointUpscaler(
            self.joint,
            self.first_stage.apply_tuning(tuning.first_stage),
            self.second_stage.apply_tuning(tuning.second_stage),
        )

    def __call__(self, y: Tensor, best_quality: bool = False) -> Tensor:
        x = self._back_project(
            y,
            self.joint.operator.guess(y)
            + self._predict_detail(self.first_stage, self._repeat_pixels(y), best_quality),
        )
        return (
            x
            if self.second_stage is None
            else self._back_project(y, x + self._predict_detail(self.second_stage, x, best_quality))
        )

    def upscale_as_published(self, y: Tensor) -> Tensor:
        """The published algorithm: each patch's most likely component, with no back-projection."""
        return self.joint.operator.guess(y) + replace(self.first_stage, sharpness=None)(
            self._repeat_pixels(y)
        )

    def _repeat_pixels(self, y: Tensor) -> Tensor:
        for axis in range(2, y.ndim):
            y = y.repeat_interleave(self.joint.scale, axis)
        return y

    def _predict_detail(self, experts: Experts, image: Tensor, best_quality: bool) -> Tensor:
        # Flipping is valid only if the operator samples the centre of each cell.
        joint = self.joint
        is_symmetric = joint.relation is not None if joint.paired else joint.operator.centred
        orientation_indices = ALL_ORIENTATIONS if best_quality and is_symmetric else (0,)
        return average_over_orientations(
            lambda view, _: run_with_cuda_graph(experts, view), image, orientation_indices
        )

    def _back_project(self, y: Tensor, x: Tensor) -> Tensor:
        """Apply a data step that enforces Ax ≈ y, if A is known and the model assumes no noise."""
        if self.joint.paired or self.joint.sigma > 0:
            return x
        rho = x.new_full(
            (len(x), *[1] * (x.ndim - 1)), _BACK_PROJECTION_PENALTY / self.joint.scale**self.joint.ndim
        )
        return self.joint.operator.solve(y, x, rho)
