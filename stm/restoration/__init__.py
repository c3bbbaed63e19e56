"""Image restoration: estimates x from y = Ax + noise.

A task builds a `Measurement`, looks up a `Restorer` by its method name, and calls it.

- `tasks`, `nn_modules`: the public functions and `nn.Module`s.
- `opaque_calls`, `argument_trees`, `standard_graph`: those modules under tracers.
- `physics`: deepinv's noise levels, noise models and stacked physics.
- `measurement`, `restorer`: the validated input, and the base class and registry of methods.
- `uncertainty`: the posterior deviation of denoised pixels.
- `solvers/`, `tv`: the methods, and the algorithms that invert an operator.
- `denoisers/`: the patch denoisers that the solvers call as their prior step.
- `noise/`: the noise model, its estimation, and variance stabilisation.
- `batching`, `tiling`, `model_cache`, `progress`, `channels`, `checks`: shared utilities.
"""

from stm.restoration import tv  # noqa: F401  (registers its methods)
from stm.restoration.measurement import Measurement
from stm.restoration.restorer import RESTORERS, Restorer
from stm.restoration.solvers import (
    epll,  # noqa: F401  (registers its methods)
    upscaling,  # noqa: F401  (registers its methods)
)

__all__ = ["RESTORERS", "Measurement", "Restorer"]
