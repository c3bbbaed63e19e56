"""The code that treats a gate's parameters by name: the optimizer's tables, and inheritance."""

import pytest
import torch
from torch import nn

import stm
from stm.training.tuning.gate_initialisation import inherit_gate
from stm.training.tuning.gate_optimizer import create_gate_optimizer


def add_parameter(stage):
    stage.new_parameter = nn.Parameter(torch.zeros(3))


def add_layer(stage):
    stage.new_embedding = nn.Linear(2, 2)


def rename_parameter(stage):
    stage.new_parameter = stage.log_energy_weight
    del stage.log_energy_weight


def rename_layer(stage):
    stage.new_layers = stage.convolutions
    del stage.convolutions


def load_modified_gate(modify_stage):
    gate = stm.load("grey").get_gate()
    for stage in gate.stages:
        modify_stage(stage)
    return gate


def test_optimizer_assigns_each_parameter_its_algorithm_and_lr_factor():
    gate = stm.load("grey").get_gate()
    adam, muon = create_gate_optimizer(gate, lr=0.03, step_count=10).optimizers.values()
    factors = {parameter: group["factor"] for group in adam.param_groups for parameter in group["params"]}
    expected_factors, expected_matrices = dict.fromkeys(gate.parameters(), 1.0), []
    for stage in gate.stages:
        expected_factors |= {stage.filters: 0.3, stage.basis_correction: 0.3}
        expected_factors |= {stage.log_variance_correction: 3.0, stage.log_energy_weight: 3.0}
        expected_matrices += [layer.weight for layer in (stage.embedding, *stage.convolutions)]
    for matrix in expected_matrices:
        del expected_factors[matrix]
    assert factors == expected_factors
    assert set(muon.param_groups[0]["params"]) == set(expected_matrices)


@pytest.mark.parametrize(
    ("modify_stage", "message"),
    [
        (add_parameter, "new_parameter"),
        (add_layer, "new_embedding.weight"),
        (rename_parameter, "new_parameter.*log_energy_weight"),
        (rename_layer, "new_layers.weight.*convolutions.weight"),
        (lambda stage: delattr(stage, "skip_scale"), "without a parameter.*skip_scale"),
    ],
)
def test_optimizer_raises_on_added_renamed_or_removed_parameter(modify_stage, message):
    with pytest.raises(KeyError, match=message):
        create_gate_optimizer(load_modified_gate(modify_stage), lr=0.03, step_count=10)


def test_inheritance_sets_every_parameter():
    prior = stm.load("grey")
    gate, axes = stm.load("grey").get_gate().requires_grad_(False), prior.axes().to(torch.zeros(()))
    for parameter in gate.parameters():
        parameter.fill_(torch.nan)
    inherit_gate(gate, axes, prior.get_gate(), axes)
    assert all(parameter.isfinite().all() for parameter in gate.parameters())


@pytest.mark.parametrize(
    ("modify_stage", "error_type", "message"),
    [
        (add_parameter, RuntimeError, "Missing key.*new_parameter"),
        (add_layer, RuntimeError, "Missing key.*new_embedding.weight"),
        (rename_parameter, AttributeError, "log_energy_weight"),
        (rename_layer, AttributeError, "convolutions"),
    ],
)
def test_inheritance_raises_on_added_or_renamed_parameter(modify_stage, error_type, message):
    axes = stm.load("grey").axes().to(torch.zeros(()))
    gate, source = load_modified_gate(modify_stage), load_modified_gate(modify_stage)
    with pytest.raises(error_type, match=message):
        inherit_gate(gate, axes, source, axes)
