"""When a run's state is saved, and whether a saved state belongs to the run. `stm.storage` has the format."""

import math
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from stm.numerics.collectives import ProcessGroup

CHECKSUM_KEY = "dataset checksum"  # in an identity; a stored one without it matches any checksum
_MIN_WRITE_INTERVAL_SECONDS = 10.0  # bounds the time spent on writing, and the work that a crash loses


class CheckpointStore(Protocol):
    """Persistent storage for one checkpoint. Only the main rank reads and writes it."""

    path: Path

    def read(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Return the last (identity, state) written, or None. Raise ValueError if the store is unusable."""

    def write(self, identity: dict[str, Any], state: dict[str, Any]) -> None:
        """Replace the stored checkpoint atomically."""


class Checkpoint:
    """Buffers a run's latest state and writes it to `store` periodically.

    `identity` holds the settings that must be equal for a run to resume from a stored state.
    """

    def __init__(self, store: CheckpointStore, identity: dict[str, Any], process_group: ProcessGroup) -> None:
        self.store, self.identity, self.process_group = store, identity, process_group
        self.pending_state: dict[str, Any] | None = None
        self.last_write_time = -math.inf

    def read(self, default_keys: Collection[str] = ()) -> dict[str, Any] | None:
        """Return the stored state on every rank, or None if there is none.

        The `default_keys` of `identity` take their stored values, since defaults may differ between releases.
        """
        stored = self._broadcast_stored_checkpoint()
        if stored is None:
            return None
        identity, state = stored
        self.identity |= {key: identity[key] for key in default_keys if key in identity}
        if CHECKSUM_KEY in self.identity:
            identity.setdefault(CHECKSUM_KEY, self.identity[CHECKSUM_KEY])
        # A fit's identity and a tuning's have different keys.
        if mismatched_keys := [key for key, value in self.identity.items() if identity.get(key) != value]:
            raise ValueError(
                f"{self.store.path} belongs to a run with a different {', '.join(mismatched_keys)}: "
                "use a new path"
            )
        return state

    def update(self, state: dict[str, Any]) -> None:
        """Buffer `state`, and write it if `_MIN_WRITE_INTERVAL_SECONDS` have passed since the last write."""
        self.pending_state = state
        if time.monotonic() - self.last_write_time >= _MIN_WRITE_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self.pending_state is not None and self.process_group.is_main_rank:
            self.store.write(self.identity, self.pending_state)
        self.pending_state, self.last_write_time = None, time.monotonic()

    def _broadcast_stored_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        result: Any = None
        if self.process_group.is_main_rank:
            try:
                result = self.store.read()
            except ValueError as error:  # raised on every rank, or the others would block
                result = error
        result = self.process_group.broadcast_object(result)
        if isinstance(result, ValueError):
            raise result
        return result
