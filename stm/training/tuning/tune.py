"""`stm.tune`: train a restorer on image error, through the code that restores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stm.data.checksums import compute_image_checksum, reduce_checksum
from stm.data.sources import list_images
from stm.files import AnyPath
from stm.fitting.loop.algorithm import FitAlgorithm
from stm.fitting.loop.checkpoint import CHECKSUM_KEY, Checkpoint
from stm.fitting.loop.loop import FitLoop
from stm.mixtures.parameterised import FIT_ONLY_BUFFERS
from stm.monitoring.records import Callback, FitResult
from stm.numerics.collectives import ProcessGroup
from stm.numerics.limits import check_count
from stm.numerics.linalg import promote_to_float32
from stm.priors.image_model import ImageModel
from stm.priors.tuning import TuningKind
from stm.restoration.noise import Noise
from stm.storage.checkpoints import CheckpointFile, read_resume_options
from stm.training.callbacks import ImageCallbacks
from stm.training.tuning.gate_objective import GateObjective
from stm.training.tuning.objectives import JointObjective, TuningObjective, UngatedObjective

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_OBJECTIVES: dict[TuningKind, type[TuningObjective]] = {
    "gate": GateObjective,
    "ungated": UngatedObjective,
    "joint": JointObjective,
}


def tune(
    model: ImageModel,
    images: Any,
    *,
    max_iter: int = 500,
    batch_size: int = 4,
    lr: float | None = None,
    sigma: Noise | float | None = None,
    inherit: bool = True,
    seed: int = 0,
    validation: Any = None,
    callbacks: Sequence[Callback] = (),
    logdir: AnyPath | None = None,
    writer: "SummaryWriter | None" = None,  # noqa: UP037 (or inspect.signature would fail)
    checkpoint: AnyPath | None = None,
    distributed: bool = True,
) -> FitResult:
    """Learn `model.tuning` by restoring degraded crops of `images`. The density does not change.

    A prior gets a gate, which is trained on white noise with σ from 1.5 to 75 grey levels, on simulated
    cameras and microscopes, on the noise in `images`, and on iterates of deblurring, inpainting and
    upscaling. A joint model is trained on its own degradation. An existing tuning is trained further.

    Args:
        model: A fitted `PatchPrior` on a mixture, or a fitted `JointModel`.
        images: Files, directories, tensors or a Dataset of them; for a paired model, (high, low) pairs.
        max_iter: The number of optimizer steps, over which the learning rate decays to zero.
        batch_size: Crops per step, in each process.
        lr: The peak learning rate, of which a gate's network uses a tenth. By default 0.03, or 0.005 for a
            gate that is already trained.
        sigma: The noise in a prior's `images`. By default it is estimated, and 0 means no noise.
        inherit: Whether a new gate's network is initialised from the bundled gate.
        seed: The seed of the crops and their degradations.
        validation: Images whose restorations are logged to TensorBoard.
        callbacks: Each is called as `callback(model, record)` every 10 steps, and may return True to stop.
        logdir: A directory for TensorBoard logs.
        writer: An existing `SummaryWriter`, instead of `logdir`.
        checkpoint: The path of a checkpoint file. If it exists, the run resumes from it.
        distributed: Whether to train with the other processes of an initialised `torch.distributed` group.

    >>> import stm
    >>> scan, joint = stm.images.to_grey(stm.images.sample())[..., :48, :48], stm.JointModel(2, 2)
    >>> _ = stm.fit(joint, scan, max_iter=2)
    >>> tune(joint, scan, max_iter=2).iterations
    2
    """
    if not isinstance(model, ImageModel):
        raise TypeError(f"model must be a PatchPrior or a JointModel, got {type(model).__name__}")
    if not model.model.is_fitted:
        raise ValueError("model is not fitted: call stm.fit first")
    settings = {
        "max_iter": check_count("max_iter", max_iter),
        "batch_size": check_count("batch_size", batch_size),
    }
    group = ProcessGroup.from_default_group(model.model.device, distributed)
    kind = _select_tuning_kind(model, checkpoint)
    images = list_images(images, model.paired)
    objective = _OBJECTIVES[kind](model, images, seed * group.size + group.rank, sigma, inherit)
    lr = objective.default_lr if lr is None else lr
    identity = {
        "method": "tune",
        "model": model.config(),
        **settings,
        "lr": lr,
        "seed": seed,
        "dataset": group.all_gather(objective.crops.distinct_count)[0],
        "density": _compute_density_fingerprint(model),
    }
    saver = None
    if checkpoint is not None:
        identity[CHECKSUM_KEY] = reduce_checksum(compute_image_checksum(images, model.paired), group)
        saver = Checkpoint(CheckpointFile(checkpoint), identity, group)
    state = saver.read() if saver else None
    if model.tuning is None or model.tuning.kind != kind:
        model.tuning = objective.create_tuning(bool(state), seed, distributed)
    if state:
        model.tuning.load_state_dict(state["model"])
    algorithm = TuningAlgorithm(objective, group, max_iter, batch_size, lr)
    loop = FitLoop(model.tuning, algorithm, group, max_iter, checkpoint=saver)
    return loop.run("tune", state, ImageCallbacks(model, callbacks, logdir, writer, validation))


def _select_tuning_kind(model: ImageModel, checkpoint: AnyPath | None) -> TuningKind:
    """Return the kind that `checkpoint` was training, else that of `model.tuning`, else the default."""
    if model.default_tuning_kind == "gate" and read_resume_options(checkpoint).tune_without_gate:
        return "ungated"
    return model.tuning_kind or model.default_tuning_kind


@torch.no_grad()
def _compute_density_fingerprint(model: ImageModel) -> list[str]:
    """Return each tensor's sum and squared norm to three digits. Checkpoints store this in their identity."""
    state = model.model.state_dict()
    vectors = [
        promote_to_float32(t.flatten()) for name, t in state.items() if not name.endswith(FIT_ONLY_BUFFERS)
    ]
    return [f"{total:.3g}" for vector in vectors for total in (vector.sum(), vector @ vector)]


class TuningAlgorithm(FitAlgorithm):
    """Stochastic gradient steps on a `TuningObjective`, averaged over the processes of `group`."""

    is_stochastic, objective_name = True, "psnr"

    def __init__(
        self, objective: TuningObjective, group: ProcessGroup, max_iter: int, batch_size: int, lr: float
    ) -> None:
        self.objective, self.group, self.batch_size = objective, group, batch_size
        self.optimizer = objective.create_optimizer(lr, max_iter)
        with torch.no_grad():
            objective.prepare_training()
        self.completed_steps, self.gradient_norm = 0, torch.zeros(())

    @torch.enable_grad()
    def step(self) -> Tensor:
        gradient_and_psnr = self.objective.compute_gradient(
            self.completed_steps, self.batch_size, self.optimizer
        )
        if self.group.size > 1:
            gradient_and_psnr = self.group.all_reduce_sum([gradient_and_psnr])[0] / self.group.size
        self.gradient_norm = self.optimizer.step(self.completed_steps, gradient_and_psnr[:-1])
        self.completed_steps += 1
        self.rows_seen += self.batch_size * self.group.size
        return gradient_and_psnr[-1].clone()  # a view would keep the gradient's storage allocated

    def get_diagnostics(self) -> dict[str, dict[str, float]]:
        lr = self.optimizer.compute_lr(self.completed_steps - 1)
        return {"tuning": {"step_size": lr, "gradient_norm": float(self.gradient_norm)}}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.completed_steps, **self.optimizer.state_dict(), **self.objective.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.completed_steps = state["steps"]
        self.optimizer.load_state_dict(state)
        self.objective.load_state_dict(state)
