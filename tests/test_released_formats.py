"""Model files, checkpoints and state dicts that earlier releases wrote give the same results today."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stm
from stm.storage import archive
from stm.storage.checkpoints import read_resume_options
from stm.storage.migrations import read_migrated
from tests import released_files
from tests.released_files import DENSITIES, RUNS

FIXTURES = Path(__file__).parent / "fixtures"
FORMAT_3 = FIXTURES / "format-3"
# The maximum difference per row, in nats, between a resumed run and that release's uninterrupted run.
# A restart differs by at least 0.8. Online EM and iPALM have changed slightly, and iSPRING substantially.
RESUME_TOLERANCES = {"em": 1e-3, "mmf": 1e-3, "pca": 1e-3, "ica": 1e-3, "online": 0.02, "ipalm": 0.05}


@pytest.fixture(params=[1, 2, 3], ids="format {}".format)
def version(request):
    return request.param


@pytest.fixture
def directory(version, tmp_path):
    """A copy of one version's fixtures, because a resumed run overwrites its checkpoint."""
    directory = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy")
    assert archive.read_version(directory / "em.checkpoint") == version
    return directory


def assert_within(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(FIXTURES.rglob("*.safetensors")) if "expected" not in path.name],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_load_keeps_every_stored_tensor(path):
    loaded = stm.load(path).state_dict()
    stored_state = read_migrated(path, archive.MODEL_FORMAT)["state"]
    assert len(stored_state) == len(load_file(path))
    for name, stored in stored_state.items():
        actual = loaded[name]
        if actual.ndim > stored.ndim:
            actual = actual[:, *torch.triu_indices(*actual.shape[1:])]
        assert torch.equal(actual, stored.to(actual)), name


def test_densities_keep_log_prob(directory):
    expected = load_file(directory / "expected")
    for name, create_model in DENSITIES.items():
        model = stm.load(directory / f"{name}.safetensors")
        assert type(model) is type(create_model()) and model.is_fitted
        assert_within(model.log_prob(expected["rows"][:20]), expected[f"model {name}"], 1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_fit_checkpoint_restores_model_and_resumes(directory, version, name):
    expected, records = load_file(directory / "expected"), []
    rows, step_count = expected["rows"], RUNS[name][2]
    options = {"checkpoint": directory / f"{name}.checkpoint", "callbacks": [lambda _, r: records.append(r)]}
    model, halfway = released_files.run_fit(name, rows, 1, **options)
    assert not records and halfway.iterations == step_count
    assert_within(model.log_prob(rows[:20]), expected[f"halfway {name}"], 1e-4)

    model, result = released_files.run_fit(name, rows, 2, **options)
    assert result.history == halfway.history + records and result.iterations == 2 * step_count
    if name in ("ipalm", "ispring"):  # Their step size decays with the step count.
        assert (
            archive.read(options["checkpoint"], "stm-checkpoint")["state"]["method"]["sweeps"]
            == 2 * step_count
        )
    if version == 3:  # The algorithms have not changed since.
        assert_within(model.log_prob(rows[:20]), expected[f"end {name}"])
    elif name in RESUME_TOLERANCES:
        assert_within(model.log_prob(rows[:20]), expected[f"end {name}"], RESUME_TOLERANCES[name])
    else:  # The checkpoint is already within minibatch noise of the optimum.
        assert 0 < abs(result.log_likelihood - halfway.log_likelihood) < 0.05


def test_resumed_joint_tuning_matches_uninterrupted_run(directory):
    expected, joint, iterations = (
        load_file(directory / "expected"),
        stm.load(directory / "joint.safetensors"),
        [],
    )
    image = expected["image"]
    assert_within(stm.upscale(image[..., :12, :12], 2, prior=joint), expected["untuned"])
    callbacks = [lambda _, record: iterations.append(record.iteration)]
    released_files.tune_model(joint, image, checkpoint=directory / "tune.checkpoint", callbacks=callbacks)
    assert iterations == [14]
    assert_within(stm.upscale(image[..., :12, :12], 2, prior=joint), expected["tuned"], 1e-4)


def test_format_1_tuned_models_keep_output():
    expected = load_file(FIXTURES / "v1-expected.safetensors")
    mixture, prior, joint = (
        stm.load(FIXTURES / f"v1-{name}.safetensors") for name in ("mixture", "prior", "joint")
    )
    assert_within(mixture.log_prob(expected["rows"]), expected["log_prob"])
    assert_within(stm.denoise(expected["image"], 0.1, prior=prior), expected["denoised"])
    assert_within(stm.upscale(expected["image"], 2, prior=joint), expected["upscaled"])


def test_format_2_tuned_prior_keeps_output():
    expected, prior = (
        load_file(FIXTURES / "v2-expected.safetensors"),
        stm.load(FIXTURES / "v2-prior.safetensors"),
    )
    assert_within(stm.denoise(expected["image"], 0.1, prior=prior), expected["denoised"])


def test_format_1_prior_tuning_resumes_without_gate(tmp_path):
    image, iterations = load_file(FIXTURES / "v1-expected.safetensors")["image"], []
    prior, path = (
        stm.load(FIXTURES / "v1-prior.safetensors"),
        shutil.copy(FIXTURES / "v1-tune.checkpoint", tmp_path),
    )
    prior.tuning = None
    released_files.tune_model(
        prior, image, checkpoint=path, callbacks=[lambda _, r: iterations.append(r.iteration)]
    )
    assert iterations == [14] and prior.tuning.coarse.budget.tolist() == [prior.model.dim, 4]
    expected = load_file(FIXTURES / "v1-tune-expected.safetensors")["denoised"]
    assert_within(stm.denoise(image, 0.1, prior=prior), expected)


@pytest.fixture(scope="module")
def expected_3():
    return load_file(FORMAT_3 / "expected")


@pytest.mark.parametrize("structure", released_files.STRUCTURES)
def test_format_3_structured_mixture_keeps_log_prob(expected_3, structure):
    model = stm.load(FORMAT_3 / f"{structure}.safetensors")
    assert model.structure == structure
    assert_within(model.log_prob(expected_3["rows"][:20]), expected_3[f"model {structure}"], 1e-4)


@pytest.mark.parametrize("name", ["grey", "colour"])
def test_format_3_gated_prior_keeps_output(expected_3, name):
    prior = stm.load(FORMAT_3 / f"gated-{name}.safetensors")
    assert_within(
        stm.denoise(expected_3[f"noisy {name}"], 0.1, prior=prior), expected_3[f"denoised {name}"], 1e-4
    )


def test_format_3_paired_tuned_model_keeps_output(expected_3):
    joint = stm.load(FORMAT_3 / "paired.safetensors")
    assert_within(stm.upscale(expected_3["image"][..., :12, :12], 2, prior=joint), expected_3["paired"], 1e-4)


@pytest.mark.parametrize("name", released_files.VERSION_3_RUNS)
def test_format_3_fit_resumes(expected_3, name, tmp_path):
    path, iterations = shutil.copy(FORMAT_3 / f"{name}.checkpoint", tmp_path), []
    rows, step_count = expected_3["rows"], released_files.VERSION_3_RUNS[name][2]
    callbacks = [lambda _, record: iterations.append(record.iteration)]
    model, _ = released_files.run_version_3_fit(name, rows, 2, checkpoint=path, callbacks=callbacks)
    assert iterations[0] > step_count and iterations[-1] == 2 * step_count
    # The low-rank run has a large floor, whose dimensions that release counted in the latent weights.
    assert_within(model.log_prob(rows[:20]), expected_3[f"end {name}"], 0.03 if name == "low-rank" else 1e-3)


def test_format_3_prior_fit_resumes(expected_3, tmp_path):
    path, iterations = shutil.copy(FORMAT_3 / "prior.checkpoint", tmp_path), []
    image, callbacks = expected_3["image"], [lambda _, record: iterations.append(record.iteration)]
    prior = released_files.fit_prior(image, 2, checkpoint=path, callbacks=callbacks)
    assert iterations == [3, 4]
    assert_within(prior.log_prob(image[0, :, :30, :3].reshape(10, 1, 3, 3)), expected_3["end prior"])


def test_format_3_gate_tuning_resumes_with_parameters_and_momenta(expected_3, tmp_path):
    """Later steps differ from those of version 0.3.0, whose noise simulators draw other samples."""
    path, iterations = shutil.copy(FORMAT_3 / "gate.checkpoint", tmp_path), []
    stored, prior = load_file(path), stm.load(FORMAT_3 / "gated-grey.safetensors")
    optimizer_states, initial_priors = {}, []

    def record_initial_state(optimizer, *_):
        for parameter, state in optimizer.state.items():
            optimizer_states.setdefault(parameter, copy.deepcopy(state))
        if not initial_priors:
            initial_priors.append(copy.deepcopy(prior))

    callbacks = [lambda _, record: iterations.append(record.iteration)]
    with register_optimizer_step_pre_hook(record_initial_state):
        released_files.tune_gate(prior, expected_3["image"], checkpoint=path, callbacks=callbacks)
    assert iterations == [released_files.GATE_TUNING_STEPS]
    halfway, final = (stm.denoise(expected_3["noisy grey"], 0.1, prior=p) for p in (initial_priors[0], prior))
    assert_within(halfway, expected_3["halfway gate"], 1e-4)
    assert final.isfinite().all() and not torch.equal(final, halfway)

    # Version 0.3.0 numbered each optimizer's parameters in the order of `parameters()`.
    states = [optimizer_states[parameter] for parameter in prior.tuning.parameters()]
    actual = {}
    for optimizer_key, uses_adam in (("optimizer", True), ("second", False)):
        for index, state in enumerate(state for state in states if ("exp_avg" in state) == uses_adam):
            actual |= {f"state.method.{optimizer_key}.state.{index}.{key}": t for key, t in state.items()}
    expected = {name: tensor for name, tensor in stored.items() if name.startswith("state.method.")}
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert actual["state.method.optimizer.state.0.step"] == 10


def test_format_3_state_dicts_load(expected_3):
    mixture = stm.StudentTMixture(3, 3, structure="low-rank")
    denoiser = stm.Denoiser(stm.load(FORMAT_3 / "gated-grey.safetensors"))
    joint = stm.load(FORMAT_3 / "paired.safetensors")
    for name, module in {"mixture": mixture, "denoiser": denoiser, "paired": joint}.items():
        for tensor in module.state_dict().values():
            tensor.zero_()
        state = load_file(FORMAT_3 / f"{name}.state")
        # Nested, as in a Lightning checkpoint.
        torch.nn.Sequential(module).load_state_dict({f"0.{key}": tensor for key, tensor in state.items()})
    assert_within(mixture.log_prob(expected_3["rows"][:20]), expected_3["model low-rank"], 1e-4)
    assert_within(denoiser(expected_3["noisy grey"], 0.1), expected_3["denoised grey"], 1e-4)
    assert_within(stm.upscale(expected_3["image"][..., :12, :12], 2, prior=joint), expected_3["paired"], 1e-4)


@pytest.mark.parametrize("name", ["gaussian", "student-t"])
def test_mixture_state_dict_of_each_version_loads(directory, name):
    expected, model = load_file(directory / "expected"), DENSITIES[name]()
    stored_keys = archive.read(directory / f"{name}.safetensors", archive.MODEL_FORMAT)["state"].keys()
    state = stm.load(directory / f"{name}.safetensors").state_dict()
    model.load_state_dict({key: state[key] for key in stored_keys})
    assert_within(model.log_prob(expected["rows"][:20]), expected[f"model {name}"], 1e-4)


def test_resume_options_persist_in_rewritten_checkpoint(directory, version):
    path, rows = directory / "em.checkpoint", load_file(directory / "expected")["rows"]
    released_files.run_fit("em", rows, 2, checkpoint=path)
    assert archive.read_version(path) == archive.VERSION
    assert read_resume_options(path) == (version < 3, version < 3)


def write_format_3_checkpoint(path, content, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 3)
        archive.write(path, archive.CHECKPOINT_FORMAT, content)


@pytest.mark.parametrize(("initial_version", "is_calibrated"), [(2, False), (3, True)])
def test_image_fit_begun_before_format_3_resumes_on_raw_images(
    expected_3, tmp_path, monkeypatch, initial_version, is_calibrated
):
    content, path = archive.read(FORMAT_3 / "prior.checkpoint", archive.CHECKPOINT_FORMAT), tmp_path / "run"
    write_format_3_checkpoint(path, content | {"began": initial_version}, monkeypatch)
    prior = released_files.fit_prior(expected_3["image"], 2, checkpoint=path)
    assert (prior.contrast != 1) == is_calibrated


def test_damaged_old_checkpoint_raises_value_error(expected_3, tmp_path, monkeypatch):
    write_format_3_checkpoint(tmp_path / "run", {"began": 3, "state": {}}, monkeypatch)
    with pytest.raises(ValueError, match="run is a damaged checkpoint file"):
        released_files.run_fit("em", expected_3["rows"], 2, checkpoint=tmp_path / "run")
