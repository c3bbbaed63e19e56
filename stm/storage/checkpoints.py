"""Checkpoint files: a run's identity and state in one versioned safetensors file."""

from pathlib import Path
from typing import Any, NamedTuple

from stm.files import AnyPath, check_writable
from stm.storage import archive
from stm.storage.migrations import read_migrated


class ResumeOptions(NamedTuple):
    """Behaviour that a resumed run must keep, and that no argument selects. Only migrations enable these.

    Attributes:
        fit_raw_images: Fit on the images as given: no bundled start, no denoising and no calibration.
        tune_without_gate: Tune a prior's `UngatedTuning` instead of a gate.
    """

    fit_raw_images: bool = False
    tune_without_gate: bool = False


class CheckpointFile:
    """The `CheckpointStore` of the fitting loop, backed by the file at `path`."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self.options = Path(path), read_resume_options(path)

    def read(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Return (identity, state), or None if there is no file yet. An unusable `path` raises ValueError."""
        check_writable(self.path)
        if not self.path.exists():
            return None
        content = read_migrated(self.path, archive.CHECKPOINT_FORMAT)
        return content["identity"], content["state"]

    def write(self, identity: dict[str, Any], state: dict[str, Any]) -> None:
        content = {"identity": identity, "state": state, "options": self.options._asdict()}
        archive.write(self.path, archive.CHECKPOINT_FORMAT, content)


def read_resume_options(path: AnyPath | None) -> ResumeOptions:
    """Return the options of the checkpoint at `path`, or the defaults if there is none."""
    if path is None:
        return ResumeOptions()
    try:
        return ResumeOptions(**read_migrated(path, archive.CHECKPOINT_FORMAT)["options"])
    except ValueError:  # No file yet, or an unreadable one, which `CheckpointFile.read` reports.
        return ResumeOptions()
