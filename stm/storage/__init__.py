"""Model files, checkpoint files, their migrations, and the bundled models."""

from stm.storage.model_files import BUNDLED_NAMES, bundled, get_shared_model, is_shared_model, load, save

__all__ = ["BUNDLED_NAMES", "bundled", "get_shared_model", "is_shared_model", "load", "save"]
