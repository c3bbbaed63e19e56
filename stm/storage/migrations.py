"""Conversion of older model files, checkpoints and state dicts. No other module knows their layouts.

To change the format, raise `archive.VERSION`, add any renamed keys to `RENAMED_KEYS`, and add a function to
`_UPGRADES`. If an older run must behave differently, write an entry of `checkpoints.ResumeOptions`.
"""

from collections.abc import Callable
from typing import Any

import torch

from stm.files import AnyPath
from stm.mixtures.modules import MixtureModel
from stm.priors.gate import GateStage
from stm.priors.joint_model import JointTuning
from stm.priors.stage_tuning import StageTuning
from stm.storage import archive

type Content = dict[str, Any]

# For each owner of keys: {name up to version 3: name from version 4}.
RENAMED_KEYS = {
    "gate stage": {
        "members": "component_indices",
        "embed": "embedding",
        "told": "noise_embedding",
        "carry": "skip_scale",
        "mixers": "convolutions",
        "scores": "score_head",
        "levels": "variance_head",
        "overall": "global_variance_head",
        "window": "window_head",
        "mean": "mean_head",
        "turns": "basis_correction",
        "variances": "log_variance_correction",
        "self_trust": "log_energy_weight",
    },
    "joint tuning": {"guide": "gating_mixture", "first": "first_stage", "second": "second_stage"},
    "pair calibration": {"place": "sample_offset"},
    "loop progress": {"mark": "reference_score", "stalls": "stall_count"},
    "tuning optimizers": {"second": "muon"},
}
# A version 3 key that only this module has. It locates the module's prefix in a state dict.
_MARKER_KEYS = {"gate stage": "self_trust", "joint tuning": "first.shared_slopes"}
_VERSION_1_CANDIDATE_COUNT = 4


def read_migrated(path: AnyPath, file_format: str) -> Content:
    """Read a model file or checkpoint of any released version, and return it in the current layout.

    Raises:
        ValueError: The file is missing, damaged, of another format or from a newer release.
    """
    content = archive.read(path, file_format)
    try:
        for version in range(archive.read_version(path), archive.VERSION):
            _UPGRADES[version](content, file_format == archive.CHECKPOINT_FORMAT)
    except (LookupError, TypeError, AttributeError) as error:
        file_type = file_format.removeprefix("stm-")
        raise ValueError(f"{path} is a damaged {file_type} file ({error!r})") from error
    return content


def _upgrade_version_1(content: Content, is_checkpoint: bool) -> None:
    """Version 2 added the state of sparse EM, and a stage's `budget` (see `_add_stage_budget`)."""
    if is_checkpoint and "mixture" in (algorithm := content["state"]["method"]):
        algorithm["pruning"] = {"origin": None, "age": 0, "scores": []}


def _upgrade_version_2(content: Content, is_checkpoint: bool) -> None:
    """Version 3 added gates, pair calibration, fit options, and buffers (see `_add_mixture_buffers`)."""
    if not is_checkpoint:
        if content["kind"] == "patch-prior":
            content |= {"contrast": 1.0, "gate": None}
        elif content["kind"] == "joint-model":
            content["relation"] = None
        return
    identity, algorithm = content["identity"], content["state"]["method"]
    content["began"] = 2
    if identity["method"] != "tune":
        identity |= {"starts": None, "shrinkage": None, "floor": None}
    if "mixture" in algorithm:
        algorithm["best"] = None
    if _uses_mixture_optimizer(content):
        # The optimizer's buffers were in another coordinate system, so only the step count is valid.
        content["state"]["method"] = {"sweeps": algorithm["sweeps"], "reset_optimizer": True}


def _upgrade_version_3(content: Content, is_checkpoint: bool) -> None:
    """Version 4 renamed keys, merged a gate's Adam groups, and replaced `began` with `options`."""
    if not is_checkpoint:
        _rename_module_keys(content["state"])
        if content["kind"] == "joint-model" and content["relation"] is not None:
            _rename_keys(content["relation"], "pair calibration")
        return
    state, began_before_version_3 = content["state"], content.pop("began") < 3
    content["options"] = {
        "fit_raw_images": began_before_version_3,
        "tune_without_gate": began_before_version_3,
    }
    _rename_keys(state["progress"], "loop progress")
    if content["identity"]["method"] == "tune":
        _rename_module_keys(state["model"])
        _rename_keys(state["method"], "tuning optimizers")
        if "muon" in state["method"]:
            _merge_adam_groups(state["method"]["optimizer"])
    elif _uses_mixture_optimizer(content):
        state["method"].setdefault("reset_optimizer", False)


_UPGRADES: dict[int, Callable[[Content, bool], None]] = {
    1: _upgrade_version_1,
    2: _upgrade_version_2,
    3: _upgrade_version_3,
}


def _uses_mixture_optimizer(checkpoint: Content) -> bool:
    """Whether the checkpoint is of a mixture that PALM, iPALM, SPRING or iSPRING fits."""
    return "sweeps" in checkpoint["state"]["method"] and checkpoint["identity"]["family"] != "ica"


def _merge_adam_groups(optimizer_state: Content) -> None:
    """Replace one group per parameter with one per learning-rate factor, in order of first appearance."""
    groups: dict[float, Content] = {}
    for group in optimizer_state["param_groups"]:
        groups.setdefault(group["factor"], group | {"params": []})["params"] += group["params"]
    optimizer_state["param_groups"] = list(groups.values())


def _rename_keys(state: Content, owner: str, prefix: str = "") -> None:
    """Apply `RENAMED_KEYS[owner]` in place, to the name that follows `prefix` in each dotted key."""
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        if name in RENAMED_KEYS[owner]:
            state[prefix + RENAMED_KEYS[owner][name] + dot + suffix] = state.pop(key)


def _rename_module_keys(state: Content) -> None:
    for owner, marker in _MARKER_KEYS.items():
        for prefix in [key.removesuffix(marker) for key in state if key.endswith(marker)]:
            _rename_keys(state, owner, prefix)


# A state dict has no version, so these run in every `load_state_dict`, and leave a current one unchanged.


@GateStage.register_state_migration
def _rename_gate_stage_keys(stage: GateStage, state: Content, prefix: str) -> None:
    _rename_keys(state, "gate stage", prefix)


@JointTuning.register_state_migration
def _rename_joint_tuning_keys(tuning: JointTuning, state: Content, prefix: str) -> None:
    _rename_keys(state, "joint tuning", prefix)


@StageTuning.register_state_migration
def _add_stage_budget(stage: StageTuning, state: Content, prefix: str) -> None:
    """Version 1 scored components on all `dim` coordinates."""
    if f"{prefix}affinity" in state:
        state.setdefault(f"{prefix}budget", torch.tensor([stage.dim, _VERSION_1_CANDIDATE_COUNT]))


@MixtureModel.register_state_migration
def _add_mixture_buffers(model: MixtureModel, state: Content, prefix: str) -> None:
    """Versions 1 and 2 had no `shrinkage` or `drawn_means`."""
    if f"{prefix}floor" in state and f"{prefix}shrinkage" not in state:
        state[f"{prefix}shrinkage"] = torch.zeros_like(model.shrinkage)
        if not model.zero_mean and f"{prefix}means" in state:
            state[f"{prefix}drawn_means"] = state[f"{prefix}means"].detach().clone()


@MixtureModel.register_state_migration
def _add_stream_buffers(model: MixtureModel, state: Content, prefix: str) -> None:
    """Formats 1 to 3 did not record the rows that a mixture was fitted to."""
    if f"{prefix}floor" in state:
        for name in ("fitted_row_count", "data_fingerprint"):
            state.setdefault(prefix + name, torch.zeros_like(getattr(model, name)))
