"""Writes the fixtures of a released format version. To add them to tests/fixtures:

PYTHONPATH=<a checkout of that release> python -P tests/released_files.py tests/fixtures/format-<version>
"""

import sys
from pathlib import Path

import safetensors.torch
import torch

import stm
from stm.priors.gate import Gate

DENSITIES = {
    "gaussian": lambda: stm.GaussianMixture(3, 3),
    "student-t": lambda: stm.StudentTMixture(3, 3),
    "pixels": lambda: stm.IndependentPixels(3),
    "one-gaussian": lambda: stm.SingleGaussian(3),
    "pca": lambda: stm.SparsePCA(3),
    "ica": lambda: stm.ICA(3),
}
# Name: (density, method, steps up to the checkpoint). A complete run takes twice as many steps.
RUNS = {
    "em": ("gaussian", "em", 2),
    "mmf": ("student-t", "mmf", 2),
    "online": ("student-t", "online", 10),
    "ipalm": ("student-t", "ipalm", 2),
    "ispring": ("student-t", "ispring", 10),
    "pca": ("pca", "em", 2),
    "ica": ("ica", "ipalm", 2),
}


def run_fit(name, rows, half_count, **options):
    """Return (model, fit result) after `half_count` half_count of the run `name`."""
    density, method, step_count = RUNS[name]
    model = DENSITIES[density]()
    return model, stm.fit(
        model, rows, method, max_iter=half_count * step_count, tol=0, batch_size=100, **options
    )


def tune_model(model, image, **options):
    return stm.tune(model, image, max_iter=14, batch_size=1, **options)


def write_common_files(directory):
    torch.manual_seed(0)
    rows = torch.distributions.StudentT(3.0).sample((300, 3)) @ torch.randn(3, 3)
    image = stm.images.to_grey(stm.images.sample())[..., 100:132, 190:222].contiguous()
    expected = {"rows": rows, "image": image}
    for name, create_model in DENSITIES.items():
        model = create_model()
        stm.fit(model, rows, max_iter=5)
        stm.save(model, directory / f"{name}.safetensors")
        expected[f"model {name}"] = model.log_prob(rows[:20])
    for name in RUNS:
        halfway = run_fit(name, rows, 1, checkpoint=directory / f"{name}.checkpoint")[0]
        expected[f"halfway {name}"] = halfway.log_prob(rows[:20])
        expected[f"end {name}"] = run_fit(name, rows, 2)[0].log_prob(rows[:20])

    joint = stm.JointModel(2, 1, sampling="stride", blur=1.0)
    stm.fit(joint, image, max_iter=2)
    stm.save(joint, directory / "joint.safetensors")
    expected["untuned"] = stm.upscale(image[..., :12, :12], 2, prior=joint)
    tune_model(joint, image, checkpoint=directory / "tune.checkpoint", callbacks=[lambda *_: True])
    joint.tuning = None
    tune_model(joint, image)
    expected["tuned"] = stm.upscale(image[..., :12, :12], 2, prior=joint)
    save_tensors(expected, directory / "expected")


# Models and fit methods that format version 3 added, or that the earlier fixtures do not cover.
STRUCTURES = ("tied", "diag", "spherical", "low-rank")
# Name: (structure, method, steps up to the checkpoint, other arguments of `stm.fit`).
VERSION_3_RUNS = {
    "palm": ("full", "palm", 2, {}),
    "spring": ("full", "spring", 10, {}),
    "saga": ("full", "ispring", 10, {"estimator": "saga"}),
    "low-rank": ("low-rank", "mmf", 2, {"starts": 2, "shrinkage": 3.0, "floor": 0.01}),
}
GATE_TUNING_STEPS = 20  # The checkpoint is written after 10.


def run_version_3_fit(name, rows, half_count, **options):
    """Like `run_fit`, with validation rows, so that the checkpoint holds a best state."""
    structure, method, step_count, run_options = VERSION_3_RUNS[name]
    model = stm.StudentTMixture(3, 3, structure=structure)
    options |= run_options | {"max_iter": half_count * step_count, "tol": 0, "batch_size": 100}
    return model, stm.fit(model, rows, method, validation=rows[:50], **options)


def create_gated_prior(image):
    """A fitted prior with a small gate. Its parameters are random, so each affects the result."""
    channels = image.shape[1]
    prior = stm.PatchPrior(stm.StudentTMixture(3, channels * 8, zero_mean=True), channels, data_range=1.0)
    stm.fit(prior, image, max_iter=3, sigma=0)
    sizes = {"components": 2, "directions": 4, "filters": 4, "width": 4, "blocks": 1}
    prior.tuning = Gate(channels=channels, size=3, ndim=2, stride=2, stages=2, **sizes)
    with torch.no_grad():
        [component_indices] = prior.tuning.stages[1].buffers()
        component_indices.add_(1)
        for parameter in prior.tuning.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return prior


def tune_gate(prior, image, **options):
    return stm.tune(prior, image, max_iter=GATE_TUNING_STEPS, batch_size=1, sigma=0, **options)


def fit_prior(image, half_count, **options):
    prior = stm.PatchPrior(stm.GaussianMixture(2, 8, zero_mean=True), data_range=1.0)
    stm.fit(prior, image, "em", max_iter=2 * half_count, tol=0, sigma=0, **options)
    return prior


def save_tensors(tensors, path):
    safetensors.torch.save_file({name: t.detach().contiguous().clone() for name, t in tensors.items()}, path)


def write_version_3_files(directory):
    torch.manual_seed(0)
    expected = safetensors.torch.load_file(directory / "expected")
    rows, image = expected["rows"], expected["image"]
    for structure in STRUCTURES:
        model = stm.StudentTMixture(3, 3, structure=structure)
        stm.fit(model, rows, max_iter=5)
        stm.save(model, directory / f"{structure}.safetensors")
        expected[f"model {structure}"] = model.log_prob(rows[:20])
    save_tensors(model.state_dict(), directory / "mixture.state")
    for name in VERSION_3_RUNS:
        run_version_3_fit(name, rows, 1, checkpoint=directory / f"{name}.checkpoint")
        expected[f"end {name}"] = run_version_3_fit(name, rows, 2)[0].log_prob(rows[:20])
    fit_prior(image, 1, checkpoint=directory / "prior.checkpoint")
    expected["end prior"] = fit_prior(image, 2).log_prob(image[0, :, :30, :3].reshape(10, 1, 3, 3))

    colour_image = stm.images.sample()[..., 100:132, 190:222]
    for name, clean in (("colour", colour_image), ("grey", image)):
        prior = create_gated_prior(clean)
        stm.save(prior, directory / f"gated-{name}.safetensors")
        expected[f"noisy {name}"] = noisy = (clean + 0.1 * torch.randn_like(clean))[..., :16, :16]
        expected[f"denoised {name}"] = stm.denoise(noisy, 0.1, prior=prior)
    save_tensors(stm.Denoiser(prior).state_dict(), directory / "denoiser.state")
    tune_gate(prior, image, checkpoint=directory / "gate.checkpoint", callbacks=[lambda *_: True])
    expected["halfway gate"] = stm.denoise(noisy, 0.1, prior=prior)

    high = stm.images.to_grey(stm.images.sample())[..., 100:164, 190:254]
    pairs = [(high, 0.5 * stm.operators.Downsample(2, "stride", 1.0).A(high) + 0.2)]
    joint = stm.JointModel(2, 1, paired=True)
    stm.fit(joint, pairs, max_iter=2)
    tune_model(joint, pairs)
    stm.save(joint, directory / "paired.safetensors")
    save_tensors(joint.state_dict(), directory / "paired.state")
    expected["paired"] = stm.upscale(image[..., :12, :12], 2, prior=joint)
    save_tensors(expected, directory / "expected.new")
    (directory / "expected.new").replace(directory / "expected")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write_common_files(Path(sys.argv[1]))
    write_version_3_files(Path(sys.argv[1]))
