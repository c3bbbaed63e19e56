"""The part of `stm deblur` that gives each image its kernel."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm import images
from stm.cli.kernel_options import KernelOption
from stm.cli.paths import create_directory, get_relative_path, is_directory_target
from stm.cli.restoration_job import RestorationJob
from stm.cli.result_output import ResultOutput
from stm.cli.terminal import print_warning
from stm.images.writing import supports_floats
from stm.operators import Blur, Identity, Operator
from stm.operators.blur import Boundary
from stm.restoration.measurement import Measurement
from stm.restoration.solvers.blind.estimation import Verdict, measure_without_kernel


class DeblurJob(RestorationJob):
    """A job whose operator depends on each file's pixel size, or is estimated from each of its images."""

    def deblur_files(
        self,
        source: Path,
        target: str,
        kernel: KernelOption | None,
        boundary: Boundary,
        kernel_target: str | None,
    ) -> None:
        """Deblur each file of `source` with `kernel` or an estimate, and save that at `kernel_target`."""
        self.source, self.target, self.kernel_target = source, target, kernel_target
        self.kernel, self.boundary = kernel, boundary
        placeholder = Blur(torch.ones(1, 1), boundary)  # `_measure` replaces it
        self.run(source, target, lambda file: placeholder, [kernel.path] if kernel and kernel.path else [])

    def _measure(self, output: ResultOutput, operator: Operator, frame_count: int) -> list[Measurement]:
        kernel_path = self._reserve_kernel_path(output)
        if self.kernel is None:
            kernels, measurements = self._estimate_kernels(output, *super()._measure(output, operator, 1))
        else:
            kernels = [self.kernel.adapt_to_picture(output.picture)]
            measurements = super()._measure(output, Blur(kernels[0], self.boundary), 1)
        if kernel_path is not None:
            _write_kernels(kernel_path, kernels)
        return measurements

    def _estimate_kernels(
        self, output: ResultOutput, batch: Measurement
    ) -> tuple[list[Tensor], list[Measurement]]:
        """Return each image's kernel and measurement. An image without blur is passed through unchanged."""
        noises = [None if batch.is_noise_estimated else noise for noise in batch.noises]
        estimates, measurements = measure_without_kernel(
            batch.original, self.restorer, self.boundary, noises, output.scene.hidden
        )
        for number, (_, verdict) in enumerate(estimates, 1):
            if verdict is not Verdict.BLURRED:
                subject = "the input" if len(estimates) == 1 else f"frame {number} of the input"
                print_warning(f"{output.path}: {subject} {verdict.value}")
        return [estimate.kernel for estimate in estimates], measurements

    def _describe_noise(self, measurements: list[Measurement], peak: float) -> str:
        deblurred = [measurement for measurement in measurements if measurement.operator != Identity()]
        return super()._describe_noise(deblurred, peak) if deblurred else ""

    def _reserve_kernel_path(self, output: ResultOutput) -> Path | None:
        if self.kernel_target is None:
            return None
        path = Path(self.kernel_target)
        if is_directory_target(self.source, self.kernel_target):
            path /= f"{get_relative_path(output.path, Path(self.target))}.npy"
            create_directory(path.parent)
        images.check_format(path, torch.ones(1, 1, 1, 1))
        return output.registry.reserve_path(path, f"the kernel for {output.path}")


def _write_kernels(path: Path, kernels: list[Tensor]) -> None:
    """Write `kernels`, padded to one size, as frames. Without floats, the largest tap is white."""
    height, width = (max(kernel.shape[axis] for kernel in kernels) for axis in (-2, -1))
    stack = torch.stack(
        [pad(k.cpu(), [(width - k.shape[-1]) // 2] * 2 + [(height - k.shape[-2]) // 2] * 2) for k in kernels]
    )[:, None].float()
    frames = {"I": len(stack)} if len(stack) > 1 else {}
    images.write(
        path, images.Picture(stack, batch_axes=frames) if supports_floats(path) else stack / stack.max()
    )
