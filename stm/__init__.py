"""Student-t and Gaussian mixtures for PyTorch, and image restoration with them."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the names of `_EXPORTS`, for type checkers and the reference pages
    from stm.api import fit, train
    from stm.fitting.initialisation.initialise import initialise
    from stm.fitting.partial_fit import partial_fit
    from stm.fitting.selection.select import select_mixture
    from stm.mixtures.conversion import from_sklearn, to_sklearn
    from stm.mixtures.distributions import MultivariateStudentT
    from stm.mixtures.head import MixtureHead
    from stm.mixtures.modules import GaussianMixture, StudentTMixture
    from stm.monitoring.records import FitResult, Record
    from stm.priors.classic import ICA, IndependentPixels, SingleGaussian, SparsePCA
    from stm.priors.joint_model import JointModel
    from stm.priors.patch_prior import PatchPrior
    from stm.restoration.measurement import estimate_noise
    from stm.restoration.nn_modules import EPLL, Denoiser, PatchLoss
    from stm.restoration.noise import Noise, noise_level
    from stm.restoration.tasks import deblur, denoise, estimate_kernel, inpaint, restore, upscale
    from stm.storage import bundled, load, save
    from stm.training.sizing import model_for
    from stm.training.tuning.tune import tune

__version__ = "0.4.0"

# Each name is imported on first access: `stm --help` needs no torch, and fitting rows no restoration code.
_EXPORTS = {
    "stm.api": ("fit", "train"),
    "stm.fitting.initialisation.initialise": ("initialise",),
    "stm.fitting.partial_fit": ("partial_fit",),
    "stm.fitting.selection.select": ("select_mixture",),
    "stm.mixtures.conversion": ("from_sklearn", "to_sklearn"),
    "stm.mixtures.distributions": ("MultivariateStudentT",),
    "stm.mixtures.head": ("MixtureHead",),
    "stm.mixtures.modules": ("GaussianMixture", "StudentTMixture"),
    "stm.monitoring.records": ("FitResult", "Record"),
    "stm.priors.classic": ("ICA", "IndependentPixels", "SingleGaussian", "SparsePCA"),
    "stm.priors.joint_model": ("JointModel",),
    "stm.priors.patch_prior": ("PatchPrior",),
    "stm.restoration.measurement": ("estimate_noise",),
    "stm.restoration.nn_modules": ("EPLL", "Denoiser", "PatchLoss"),
    "stm.restoration.noise": ("Noise", "noise_level"),
    "stm.restoration.tasks": ("deblur", "denoise", "estimate_kernel", "inpaint", "restore", "upscale"),
    "stm.storage": ("bundled", "load", "save"),
    "stm.training.sizing": ("model_for",),
    "stm.training.tuning.tune": ("tune",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
_PUBLIC_SUBMODULES = ("images", "metrics", "operators", "optim", "restoration", "sklearn")

# Static tools need a literal list to treat the imports above as exports.
__all__ = [
    "Denoiser",
    "EPLL",
    "FitResult",
    "GaussianMixture",
    "ICA",
    "IndependentPixels",
    "JointModel",
    "MixtureHead",
    "MultivariateStudentT",
    "Noise",
    "PatchLoss",
    "PatchPrior",
    "Record",
    "SingleGaussian",
    "SparsePCA",
    "StudentTMixture",
    "bundled",
    "deblur",
    "denoise",
    "estimate_kernel",
    "estimate_noise",
    "fit",
    "from_sklearn",
    "initialise",
    "inpaint",
    "load",
    "model_for",
    "noise_level",
    "partial_fit",
    "restore",
    "save",
    "select_mixture",
    "to_sklearn",
    "train",
    "tune",
    "upscale",
]


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        value = getattr(import_module(_MODULE_BY_NAME[name]), name)
    elif name.isidentifier() and not name.startswith("_") and find_spec(f"stm.{name}"):
        value = import_module(f"stm.{name}")
    else:
        raise AttributeError(f"module 'stm' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    # scikit-learn is an optional dependency.
    return [*__all__, *(name for name in _PUBLIC_SUBMODULES if name != "sklearn" or find_spec("sklearn"))]
