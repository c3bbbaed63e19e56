"""Mixtures as scikit-learn estimators. They need the `sklearn` extra."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "stm.sklearn needs scikit-learn 1.6 or newer: pip install 'stm-torch[sklearn]'"
    ) from error

from stm.sklearn.classifier import MixtureClassifier
from stm.sklearn.mixtures import GaussianMixture, StudentTMixture

__all__ = ["GaussianMixture", "MixtureClassifier", "StudentTMixture"]
