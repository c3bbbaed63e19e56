"""The base class of restoration methods, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from stm import storage
from stm.numerics.backward import with_exact_products
from stm.numerics.limits import check_data_range
from stm.numerics.linalg import use_full_precision
from stm.operators import Identity
from stm.priors.image_model import ImageModel
from stm.restoration.checks import check_choice, check_flag, check_images, validate_device
from stm.restoration.measurement import Measurement, Sigma
from stm.restoration.model_cache import assume_models_unchanged, is_fitted
from stm.restoration.noise.equalising import convert_sigma_map, is_sigma_map
from stm.restoration.physics import convert_channel_sigmas
from stm.restoration.uncertainty import estimate_posterior_std

Quality = Literal["default", "best"]

RESTORERS: dict[str, type[Restorer]] = {}


@dataclass(frozen=True)
class Restorer(ABC):
    """A restoration method and its options.

    A subclass that passes `method="name"` is registered in `RESTORERS`, and every task then accepts that
    name.

    Attributes:
        models: The model types that the method accepts as `prior`.
        accepts_sigma_map: Whether the method uses a σ for each pixel.
        is_posterior_mean: Whether its denoiser approximates the posterior mean, as `estimate_std` assumes.
        prior: An instance of one of `models`, or None.
        quality: "default" or "best".
        data_range: The distance from black to white, or None to estimate it.
        device: The compute device, or None for the measurement's.
        trainable: Whether gradients reach the prior.
        bundled: Returns a bundled model by name. It is used if `prior` is None.
    """

    method: ClassVar[str]
    models: ClassVar[tuple[type[ImageModel], ...]] = ()
    accepts_sigma_map: ClassVar[bool] = True
    is_posterior_mean: ClassVar[bool] = False

    prior: Any = None
    quality: Quality = "default"
    data_range: float | None = None
    device: torch.device | str | None = None
    trainable: bool = False
    bundled: Callable[[str], Any] = storage.get_shared_model

    def __init_subclass__(cls, method: str | None = None) -> None:
        if method is not None:
            cls.method, RESTORERS[method] = method, cls

    def __post_init__(self) -> None:
        check_choice("quality", self.quality, ("default", "best"))
        check_data_range(self.data_range)
        if self.device is not None:
            validate_device(self.device, torch.device("cpu"))
        if self.prior is not None and not isinstance(self.prior, self.models):
            expected = " or ".join(f"a {model_type.__name__}" for model_type in self.models) or "no prior"
            error_type = ValueError if isinstance(self.prior, ImageModel) else TypeError
            raise error_type(f"method {self.method!r} takes {expected}, got a {type(self.prior).__name__}")

    @staticmethod
    def from_method(method: str = "epll", **options: Any) -> Restorer:
        check_choice("method", method, RESTORERS)
        return RESTORERS[method](**options)

    def assumed_noise(self) -> Sigma:
        """Return the noise to use if the caller passes `sigma=None`. None means that it is estimated."""
        return None

    @abstractmethod
    def solve(self, measurement: Measurement) -> Tensor:
        """Return the estimate of x, before `measurement.result` crops it. Called once per batch."""

    def measure(self, y: Tensor, operator: Any, sigma: Sigma, ignored: Tensor | None = None) -> Measurement:
        sigma = convert_channel_sigmas(sigma, y)
        if isinstance(y, Tensor) and is_sigma_map(sigma, y):
            if not self.accepts_sigma_map:
                raise ValueError(f"method {self.method!r} takes one sigma for each image, got a sigma map")
            sigma = convert_sigma_map(sigma, y)
        return Measurement.of(y, operator, self.assumed_noise() if sigma is None else sigma, ignored)

    @with_exact_products
    def restore(self, measurement: Measurement) -> Tensor:
        with assume_models_unchanged(), use_full_precision(measurement.y.device):
            if self.prior is not None and not is_fitted(self.prior, self.trainable):
                raise ValueError("the prior is not fitted yet: call stm.fit first")
            return measurement.result(self.solve(measurement))

    def check_posterior_mean(self) -> None:
        if not self.is_posterior_mean:
            raise ValueError(f"method {self.method!r} has no posterior deviation: use method 'epll'")

    def estimate_std(self, measurement: Measurement) -> Tensor:
        """Return the posterior standard deviation of each pixel of `restore(measurement)`, without gradients.

        It takes about ten times as long as denoising at the default quality, whose error is nearly the same.
        """
        self.check_posterior_mean()
        if measurement.operator != Identity():
            raise ValueError(f"estimate_std needs the Identity operator, got {measurement.operator!r}")
        with assume_models_unchanged(), use_full_precision(measurement.y.device):
            return estimate_posterior_std(replace(self, quality="default").solve, measurement)

    def denoise(self, y: Tensor, sigma: Sigma, return_std: bool) -> Tensor | tuple[Tensor, Tensor]:
        """Return the denoised images, and if `return_std` also the result of `estimate_std`."""
        check_images(y)
        check_flag("return_std", return_std)
        measurement = self.measure(y, Identity(), sigma)
        x = self.restore(measurement)
        return (x, self.estimate_std(measurement)) if return_std else x

    def __call__(self, y: Tensor, operator: Any, sigma: Sigma = None) -> Tensor:
        return self.restore(self.measure(y, operator, sigma))

    def like(self, x: Tensor) -> Tensor:
        """Return an uninitialised scalar with x's dtype on the compute device."""
        device = x.device if self.device is None else validate_device(self.device, x.device)
        return torch.empty((), dtype=x.dtype, device=device)
