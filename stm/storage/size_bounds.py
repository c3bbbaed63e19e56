"""Lower bounds on the tensor elements that a model file must hold, given its header.

Each is within a small factor of what the constructor allocates. `stm.load` checks it first, so that a damaged
header cannot request much more memory than the size of the file.
"""

import math
from typing import Any

from stm.mixtures.density import DENSITIES
from stm.mixtures.modules import MixtureModel
from stm.mixtures.scatter import STRUCTURES, Full
from stm.numerics.limits import check_count
from stm.priors.classic import WhitenedModel
from stm.priors.gate import create_gate_shape
from stm.priors.joint_model import JointModel, compute_row_dims
from stm.priors.patch_prior import PatchPrior


def count_required_elements(description: dict[str, Any]) -> int:
    """Return the minimum number of stored elements of the model in `description`, without building it."""
    kind, config = description["kind"], description["config"]
    if kind == PatchPrior.kind:
        return count_required_elements(description["model"]) + _count_prior_tuning_elements(description)
    if kind == JointModel.kind:  # Its tuning is at most a few times as large as its mixture.
        dim = sum(compute_row_dims(check_count("scale", config["scale"]), config.get("ndim", 2)))
        return Full.n_parameters(_get_size(config, "n_components"), dim, None)
    count, dim = _get_size(config, "n_components"), _get_size(config, "dim")
    if issubclass(DENSITIES[kind], MixtureModel):
        structure = STRUCTURES[config.get("structure", "full")]
        scatter_count = structure.n_parameters(count, dim, structure.validate_rank(config.get("rank"), dim))
        member_count = math.prod(check_count("batch_shape", size) for size in config.get("batch_shape", ()))
        return member_count * (count * dim + scatter_count)
    return dim * dim if issubclass(DENSITIES[kind], WhitenedModel) else count * dim


def _count_prior_tuning_elements(description: dict[str, Any]) -> int:
    if description["gate"]:
        return create_gate_shape(description["gate"]).min_parameter_count
    # An ungated tuning has an affinity between each pair of components.
    return _get_size(description["model"]["config"], "n_components") ** 2 if description["tuned"] else 0


def _get_size(config: dict[str, Any], name: str) -> int:
    return check_count(name, config.get(name, 1))
