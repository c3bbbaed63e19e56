"""`stm.fit` and `stm.train`, the entry points that accept both rows and images.

`stm.training` is imported inside the functions, so that fitting rows loads no restoration code.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stm.files import AnyPath
from stm.fitting.fit import fit_rows
from stm.fitting.options import FitOptions
from stm.mixtures.density import Density
from stm.monitoring.records import Callback, FitResult
from stm.priors.image_model import ImageModel
from stm.storage.checkpoints import CheckpointFile

if TYPE_CHECKING:  # Annotations that use these are quoted, or `inspect.signature` would raise NameError.
    from torch.utils.tensorboard import SummaryWriter

    from stm.restoration.noise import Noise


def fit(
    model: Density | ImageModel,
    data: Any,
    method: str = "auto",
    *,
    weights: Any = None,
    labels: Any = None,
    sigma: "Noise | float | None" = None,  # noqa: UP037
    validation: Any = None,
    max_iter: int | None = None,
    max_seconds: float | None = None,
    tol: float = 1e-3,
    patience: int | None = None,
    batch_size: int | None = None,
    estimator: str = "auto",
    starts: int | None = None,
    shrinkage: float | None = None,
    floor: Any = None,
    seed: int = 0,
    callbacks: Sequence[Callback] = (),
    logdir: AnyPath | None = None,
    writer: "SummaryWriter | None" = None,  # noqa: UP037
    checkpoint: AnyPath | None = None,
    distributed: bool = True,
) -> FitResult:
    """Maximise the likelihood of `data`, on the model's device. An unfitted model is initialised first.

    A single mixture's rows may have missing values (NaN), which are marginalised exactly.
    Frozen parameters are not updated, and parameters set manually on a new mixture are its initial values.
    A float32 mixture is promoted to float64 if the data needs its precision or range, as timestamps do.

    Args:
        model: A density such as a mixture, a `PatchPrior` or a `JointModel`. It is fitted in place.
        data: Rows (n, dim) as a tensor, array, data frame, Dataset or DataLoader. For a prior or joint
            model, images: files, directories, tensors or a Dataset of them. For a batch of mixtures, a tensor
            or array (n, *batch_shape, dim), on which each mixture runs "mmf" or "em" until it converges.
        method: "em", "mmf", "online", "palm", "ipalm", "spring" or "ispring". "auto" selects by the data's
            size. Each classic patch model has only one method.
        weights: One weight per row. A weight of 3 counts as three copies.
        labels: For a mixture, each row's component index, or -1 if it is unknown. The likelihood is then
            that of the rows together with their labels.
        sigma: The noise in a prior's images, which is removed before fitting. By default it is estimated,
            and with 0 the images are used unchanged. For integer files it is a fraction of the white level.
        validation: Held-out data, in any form that `data` accepts. The fit stops when its likelihood stops
            improving, and for every stop reason keeps the model with the best held-out likelihood.
        max_iter: The maximum number of steps: passes for a full-batch method, otherwise minibatches.
        max_seconds: The time limit for steps.
        tol: The minimum gain in nats per row that counts as progress. With 0, all `max_iter` steps run.
        patience: Checks without progress before stopping. A check follows each pass, or 10 minibatches.
        batch_size: Rows per minibatch, over all processes. By default 2Kd, and at least 4,096.
            SARAH's minibatches start at this size and grow.
        estimator: The gradient estimator of "spring" and "ispring": "sarah", "saga" or "minibatch".
            "auto" is SARAH, or the estimator stored in `checkpoint`.
        starts: The number of initialisations that a new mixture compares. By default up to 32, and fewer
            if they are expensive.
        shrinkage: The pseudo-count that shrinks each component towards the average scatter shape. By
            default d/2 + 2 for full matrices, and 0 on large data.
        floor: The minimum variance, for all columns or per column. By default the quantisation variance of
            the column's resolution, step²/12. `shrinkage=0, floor=0` is plain maximum likelihood.
        seed: Seeds the initialisation and the minibatches.
        callbacks: Each is called as `callback(model, record)` at every check, and may return True to stop.
        logdir: A directory for TensorBoard logs.
        writer: A `SummaryWriter` to use instead of `logdir`. It is flushed and left open.
        checkpoint: A file that stores the run's state. If it exists, the run resumes from it.
        distributed: Whether to train with the other processes of an initialised `torch.distributed` group,
            each with its own shard of the data.

    >>> import torch
    >>> from stm import StudentTMixture
    >>> fit(StudentTMixture(2, 3), torch.randn(500, 3), "em", max_iter=5, tol=0).reason
    'max_iter'
    """
    if not isinstance(model, Density | ImageModel):
        raise TypeError(f"model must be a density, a PatchPrior or a JointModel, got {type(model).__name__}")
    options = FitOptions(
        method=method,
        weights=weights,
        labels=labels,
        validation=validation,
        max_iter=max_iter,
        max_seconds=max_seconds,
        tol=tol,
        patience=patience,
        batch_size=batch_size,
        estimator=estimator,
        starts=starts,
        shrinkage=shrinkage,
        floor=floor,
        seed=seed,
        callbacks=callbacks,
        logdir=logdir,
        writer=writer,
        checkpoint=None if checkpoint is None else CheckpointFile(checkpoint),
        distributed=distributed,
    )
    if isinstance(model, ImageModel):
        if labels is not None:
            raise ValueError(f"labels apply to mixtures, not to {type(model).__name__}")
        from stm.training.image_fits import fit_images

        return fit_images(model, data, sigma, options)
    if sigma is not None:
        raise ValueError(
            f"sigma is the noise in a PatchPrior's images and does not apply to rows, got {sigma}"
        )
    return fit_rows(model, data, options)


def train(
    model: Density | ImageModel,
    data: Any,
    method: str = "auto",
    *,
    max_iter: int | None = None,
    max_seconds: float | None = None,
    tune: int | None = None,
    sigma: "Noise | float | None" = None,  # noqa: UP037
    from_scratch: bool = False,
    validation: Any = None,
    seed: int = 0,
    callbacks: Sequence[Callback] = (),
    logdir: AnyPath | None = None,
    checkpoint: AnyPath | None = None,
) -> list[FitResult]:
    """Run `stm.fit` and then `stm.tune`, with the same defaults as the command `stm train`.

    Args:
        model: A mixture, a `PatchPrior` or a `JointModel`, such as `stm.model_for` returns. It is trained in
            place, on its own device.
        data: Rows or images in any form that `stm.fit` accepts, or a .npy file of rows.
        method: The fit's method: "auto", "em", "mmf", "online", "palm", "ipalm", "spring" or "ispring".
        max_iter: The maximum number of fit steps. With 0 the model is only tuned. Without either limit,
            "auto" runs at most 200 steps on images, or 30 from the bundled prior.
        max_seconds: The time limit for the fit's steps.
        tune: The number of tuning steps. By default 300 from the bundled prior, and otherwise 0.
        sigma: The noise in a prior's images, which is removed before fitting. By default it is estimated,
            and with 0 the images are used unchanged. For integer files it is a fraction of the white level.
        from_scratch: Use no bundled model. The images are then used unchanged.
        validation: Held-out data in the same form, for early stopping of the fit.
        seed: Seeds both stages.
        callbacks: Each is called as `callback(model, record)` at every check, and may return True to end
            that stage.
        logdir: A directory for TensorBoard logs. Tuning logs to its subdirectory `tune`.
        checkpoint: A file that stores the fit's state. Tuning uses a second file in the same directory
            (`run.ckpt`, `run-tune.ckpt`). If they exist, the run resumes.

    Returns:
        The result of each stage that ran.

    >>> import stm
    >>> scan = stm.images.to_grey(stm.images.sample())[..., :64, :64]
    >>> prior = stm.model_for(scan, patch_size=3, n_components=2)
    >>> [result.method for result in train(prior, scan, "em", max_iter=2, tune=1)]
    ['em', 'tune']
    """
    from stm.training.sizing import is_array_file, open_rows
    from stm.training.stages import get_tuning_checkpoint_path, plan_stages
    from stm.training.tuning import tune as tuning

    max_iter, tune, sigma = plan_stages(model, method, max_iter, max_seconds, tune, sigma, from_scratch)
    data, validation = (
        open_rows(source) if is_array_file(source) else source for source in (data, validation)
    )
    arguments: dict[str, Any] = {
        "sigma": sigma,
        "validation": validation,
        "seed": seed,
        "callbacks": callbacks,
    }
    results = []
    if max_iter != 0:
        limits: dict[str, Any] = {"max_iter": max_iter, "max_seconds": max_seconds}
        results.append(fit(model, data, method, logdir=logdir, checkpoint=checkpoint, **limits, **arguments))
    if tune and isinstance(model, ImageModel):
        arguments |= {
            "logdir": logdir and Path(logdir) / "tune",
            "checkpoint": get_tuning_checkpoint_path(checkpoint),
        }
        results.append(tuning.tune(model, data, max_iter=tune, inherit=not from_scratch, **arguments))
    return results
