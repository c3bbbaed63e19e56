"""A base class for modules whose state dict had another layout in an earlier release."""

from collections.abc import Callable
from typing import Any

from torch import nn

# Called as migration(module, state, prefix). It edits the keys of `state` under `prefix` in place.
type StateMigration = Callable[[Any, dict[str, Any], str], None]

_migrations: list[tuple[type, StateMigration]] = []


class MigratableModule(nn.Module):
    """Runs the migrations that `stm.storage.migrations` registers before it loads a state dict."""

    @classmethod
    def register_state_migration(cls, migration: StateMigration) -> StateMigration:
        """Decorator that applies `migration` to every instance of this class and its subclasses."""
        _migrations.append((cls, migration))
        return migration

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for module_type, migration in _migrations:
            if isinstance(self, module_type):
                migration(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)
