"""Step sizes for closures with their own batches, which may differ in size and need not be random samples."""

from typing import NamedTuple

from stm.optim.block import Block, Evaluation, StateLayout

_ASSUMED_ROWS = 1024  # if neither the geometry nor `batch_size` gives a batch's size
_WINDOW_ROWS = 256  # smaller batches are pooled, since one alone cannot show an imbalance
_MIN_REGULAR_SIZE = 0.5  # as a fraction of the typical size
_MAX_REGULAR_IMBALANCE = 0.05
# With fully imbalanced batches, step k is about 1 / (_DECAY_PER_IMBALANCE (k + _IMBALANCE_STEP_OFFSET)) of
# the usual first step. The memory of the iterate thus soon spans a whole pass of a sorted loader.
_DECAY_PER_IMBALANCE = 0.3
_IMBALANCE_STEP_OFFSET = 30

LOADER_STATE = StateLayout(
    vectors=("window_gradient",), numbers={"total_rows": 0.0, "typical_rows": 0.0, "imbalance": 0.0}
)


class LoaderBatch(NamedTuple):
    """The closure's own batch, as the block's `Geometry` measured it.

    Attributes:
        rows: Its size.
        relative_size: `rows` divided by the typical size, which is that of a random row's batch so far.
        elapsed_steps: The rows of all earlier batches, divided by the typical size.
        imbalance: The mean of `Geometry.measure_imbalance` over all rows so far, or 0 without `decay`.
        effective_rows: The size of a random sample that is as representative.
    """

    rows: float
    relative_size: float
    elapsed_steps: float
    imbalance: float
    effective_rows: float

    @property
    def is_regular(self) -> bool:
        """Whether the batch is like a random sample of the typical size, as gradient estimators assume."""
        return self.relative_size >= _MIN_REGULAR_SIZE and self.imbalance <= _MAX_REGULAR_IMBALANCE

    def compute_step_factor(self, decay_divisor: float) -> float:
        """Return the factor on the learning rate, instead of 1 / `decay_divisor` for a regular batch."""
        extra_decay = _DECAY_PER_IMBALANCE * self.imbalance * (self.elapsed_steps + _IMBALANCE_STEP_OFFSET)
        return min(1.0, self.relative_size / (decay_divisor + extra_decay))


def measure_loader_batch(block: Block, evaluation: Evaluation, sweep: int, batch_size: int) -> LoaderBatch:
    """Measure the batch of `evaluation` in step `sweep`. `batch_size` is the declared size, or 0."""
    rows = evaluation.rows or batch_size or _ASSUMED_ROWS
    earlier_rows = block.get_number("total_rows") or float(sweep * rows)
    fraction = rows / (earlier_rows + rows)
    typical_rows = block.get_number("typical_rows") or rows
    typical_rows += fraction * (rows - typical_rows)
    imbalance = measured = block.get_number("imbalance")
    if block.group["decay"] and block.synchronises:
        measured = _measure_imbalance(block, evaluation, rows)
        imbalance += fraction * (measured - imbalance)
    block.set_numbers(total_rows=earlier_rows + rows, typical_rows=typical_rows, imbalance=imbalance)
    effective_rows = 1 / (1 / rows + max(imbalance, measured))
    return LoaderBatch(rows, rows / typical_rows, earlier_rows / typical_rows, imbalance, effective_rows)


def _measure_imbalance(block: Block, evaluation: Evaluation, rows: float) -> float:
    """Return the imbalance of a moving average of gradients, which spans at least `_WINDOW_ROWS` rows."""
    assert block.geometry is not None
    weight = min(1.0, rows / _WINDOW_ROWS)
    window = [weight * part for part in evaluation.gradient]
    if weight < 1 and (previous := block.get_state("window_gradient")):
        window = [part.add_(old, alpha=1 - weight) for part, old in zip(window, previous, strict=True)]
    block.set_state("window_gradient", window)
    return float(block.geometry.measure_imbalance(window, rows * (2 - weight) / weight))
