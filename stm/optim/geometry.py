"""The interface through which a model supplies its own metric to an optimizer."""

from abc import ABC, abstractmethod

from torch import Tensor


class Geometry(ABC):
    """A block's `metric` that also defines coordinates for its gradients, and can repair its parameters.

    Every list has one tensor for each trainable parameter of the block. `rows` is the batch size: infinite if
    the gradient is exact or the size is unknown.
    """

    @abstractmethod
    def direction(self, gradient: list[Tensor], rows: float) -> list[Tensor]:
        """Return the preconditioned gradient, which the optimizer scales and subtracts.

        Called once per step, with an estimate of the `framed` gradient at the current parameter values.
        """

    def visit(self, mark: Tensor | None) -> None:  # noqa: B027
        """Record which point the parameters hold, for caching. The default does nothing.

        Called when the optimizer moves them to a point at which it evaluates gradients, and with None at the
        end of a step. The same `mark` object always identifies the same point; None identifies no point.
        """

    def framed(self, gradient: list[Tensor]) -> list[Tensor]:
        """Return the loss's `gradient` in coordinates that change slowly with the parameters.

        Called after each evaluation of the closure, at the point of that evaluation. Estimators add and store
        gradients in these coordinates, so a change of metric does not amplify earlier errors. The default is
        the identity.
        """
        return gradient

    def energy(self, gradient: list[Tensor]) -> Tensor:
        """Return the squared norm of a `framed` gradient as a 0-d tensor. The default is Euclidean.

        SARAH with `forget="auto"` calls it on gradient differences, to compare their variances.
        """
        return sum((part.square().sum() for part in gradient), gradient[0].new_zeros(()))

    def repair(self, gradient: list[Tensor], rows: float) -> bool:
        """Modify degenerate parameters in place, and return whether any changed.

        Called after each step with `wait=True`, with the `framed` gradient on that step's batch. True resets
        the block's inertia and estimator state. The default returns False.
        """
        return False

    def count_rows(self) -> int:
        """Return a counter of the samples on which the loss has been evaluated. The default is always 0.

        Called before and after a closure that has its own batch. Its increase is the size of that batch, to
        which the step is then proportional.
        """
        return 0

    def measure_imbalance(self, gradient: list[Tensor], rows: float) -> Tensor:
        """Return a 0-d tensor from 0, if `rows` random samples may give this `framed` gradient, to 1.

        Called in each step on a closure's own batches. Imbalanced batches, as from a loader that is sorted by
        class, make the step size decay faster. The default is 0.
        """
        return gradient[0].new_zeros(())

    def compute_decayed_direction(self, gradient: list[Tensor], rows: float, factor: float) -> list[Tensor]:
        """Return the `direction` for a step that is `factor` times as long as a first step.

        Called instead of `direction` if `count_rows` measured the batch. A trust region should limit the
        shortened step, since clipping the gradients of unequal batches biases their mean.
        """
        return self.direction(gradient, rows)
