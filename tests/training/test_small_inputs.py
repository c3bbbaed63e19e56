"""`stm.tune` with one crop per step, and on images that are as small as a patch."""

import math

import pytest
import torch

import stm
from stm.training.tuning import gate_objective
from tests.helpers import add_noise, fit_small_prior, load_photo


def assert_tuning_changes_parameters(model, images, **options):
    """Tune twice with `batch_size=1`: to create the tuning, and to train the existing one."""
    stm.tune(model, images, batch_size=1, **options)
    initial = torch.nn.utils.parameters_to_vector(model.tuning.parameters())
    result = stm.tune(model, images, batch_size=1, **options)
    final = torch.nn.utils.parameters_to_vector(model.tuning.parameters())
    assert math.isfinite(result.history[-1].psnr)
    assert final.isfinite().all() and not torch.equal(initial, final)


# 4 is the patch side, and 32 the minimum for the noise simulators and HQS samples.
@pytest.mark.parametrize(("height", "width"), [(4, 4), (5, 40), (31, 31), (32, 32), (33, 33)])
@pytest.mark.parametrize("sigma", [0.0, 0.1])
def test_gate_trains_on_small_image(height, width, sigma):
    image = add_noise(load_photo(40)[..., :height, :width], sigma)
    assert_tuning_changes_parameters(fit_small_prior(), image, max_iter=4, sigma=sigma)


def test_gate_trains_on_chunk_without_denoising_samples(monkeypatch):
    settings = gate_objective.GateSettings(hqs_fraction=1.0)
    monkeypatch.setattr(gate_objective, "GateSettings", lambda: settings)
    assert_tuning_changes_parameters(fit_small_prior(), load_photo(32), max_iter=3, sigma=0)


def test_joint_model_trains_on_image_of_one_patch():
    joint = stm.JointModel(2, 2)
    stm.fit(joint, load_photo(48), max_iter=2)
    assert_tuning_changes_parameters(joint, load_photo(joint.size * joint.scale), max_iter=2)


def test_image_smaller_than_patch_raises_value_error():
    with pytest.raises(ValueError, match="4 pixels"):
        stm.tune(fit_small_prior(), load_photo(3), max_iter=1)
