"""The base class of the parameters that `stm.tune` learns."""

from typing import ClassVar, Literal

from stm.numerics.migratable import MigratableModule

type TuningKind = Literal["gate", "ungated", "joint"]


class Tuning(MigratableModule):
    """Parameters learned from restoration error. They do not change the model's density.

    Attributes:
        kind: The key of this type in the tables of denoisers and tuning objectives.
    """

    kind: ClassVar[TuningKind]
