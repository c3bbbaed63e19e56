import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stm
from stm import storage
from stm.storage import archive
from stm.storage.migrations import read_migrated
from tests.helpers import fit_small_prior, make_random_model

FIXTURES = Path(__file__).parent / "fixtures"


def add_random_tuning(model):
    model.tuning = model.blank_tuning()
    for parameter in model.tuning.parameters():
        parameter.data.normal_()
    return model


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: stm.GaussianMixture(3, 2),
        lambda: stm.StudentTMixture(2, 1, zero_mean=True).bfloat16(),
        lambda: make_random_model(3, 4, 2.5),
        lambda: add_random_tuning(fit_small_prior()),
        lambda: stm.load(FIXTURES / "format-3/gated-colour.safetensors"),
        lambda: stm.load(FIXTURES / "format-3/paired.safetensors"),
        lambda: stm.PatchPrior(stm.GaussianMixture(2, 21), channels=3, ndim=3),
        lambda: add_random_tuning(stm.JointModel(3, 2, "gaussian", sampling="stride", blur=1.5, sigma=0.01)),
    ],
)
def test_save_and_load_are_lossless(create_model, tmp_path):
    model = create_model()
    stm.save(model, tmp_path / "model.safetensors")
    loaded = stm.load(tmp_path / "model.safetensors")
    assert repr(loaded) == repr(model)
    if isinstance(model, stm.JointModel):
        assert loaded.relation == model.relation
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_failed_save_keeps_existing_file(tmp_path):
    model, path = stm.GaussianMixture(2, 2), tmp_path / "model"
    stm.save(model, path)
    original_bytes = path.read_bytes()
    model.means.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        stm.save(model, path)
    assert path.read_bytes() == original_bytes and list(tmp_path.iterdir()) == [path]


def test_load_error_names_the_cause(tmp_path, monkeypatch):
    torch.save({"x": 1}, tmp_path / "pickle")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "truncated").write_bytes((FIXTURES / "v1-mixture.safetensors").read_bytes()[:-5])
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", archive.VERSION + 1)
        stm.save(stm.GaussianMixture(1, 1), tmp_path / "newer")
    messages = {"pickle": "not an stm model", "foreign": "not an stm model", "truncated": "truncated"}
    for name, message in (messages | {"newer": "upgrade stm", "absent": "no model file"}).items():
        with pytest.raises(ValueError, match=message):
            stm.load(tmp_path / name)


def assert_loads_or_raises_value_error(path):
    try:
        assert all(t.isfinite().all() for t in stm.load(path).state_dict().values())
    except ValueError as error:
        assert path.name in str(error) and "\n" not in str(error)


FIXTURE_NAMES = st.sampled_from(
    [
        "v1-mixture.safetensors",
        "v1-prior.safetensors",
        "v1-joint.safetensors",
        "v2-prior.safetensors",
        "format-3/gated-grey.safetensors",
        "format-3/paired.safetensors",
    ]
)


@settings(max_examples=150)
@given(FIXTURE_NAMES, st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), min_size=1, max_size=3))
def test_load_handles_fuzzed_bytes(tmp_path_factory, name, edits):
    data, path = bytearray((FIXTURES / name).read_bytes()), tmp_path_factory.getbasetemp() / "fuzzed"
    for position, value in edits:
        data[position % len(data)] = value
    path.write_bytes(data)
    assert_loads_or_raises_value_error(path)


@settings(max_examples=150)
@given(
    FIXTURE_NAMES,
    st.data(),
    st.sampled_from([None, -1, 0, 3, 4000, 10**30, 1e300, "x", [], {"tensor": "x"}, True]),
)
def test_load_handles_fuzzed_headers(tmp_path_factory, name, data, value):
    with safetensors.safe_open(FIXTURES / name, "pt") as file:
        metadata = file.metadata()
    content = node = json.loads(metadata["content"])
    while True:
        pair = data.draw(st.sampled_from(node["dict"]))
        if not (isinstance(node := pair[1], dict) and "dict" in node):
            break
    pair[1], path = value, tmp_path_factory.getbasetemp() / "fuzzed"
    safetensors.torch.save_file(
        safetensors.torch.load_file(FIXTURES / name), path, metadata | {"content": json.dumps(content)}
    )
    assert_loads_or_raises_value_error(path)


def test_load_rejects_zero_candidate_count(tmp_path):
    prior = add_random_tuning(fit_small_prior())
    prior.tuning.coarse.budget[1] = 0
    stm.save(prior, tmp_path / "model")
    with pytest.raises(ValueError, match="budget must be positive"):
        stm.load(tmp_path / "model")


def test_bundled_models_are_tuned_and_under_25_mb():
    assert all(stm.bundled(name).tuning is not None for name in storage.BUNDLED_NAMES)
    assert sum(path.stat().st_size for path in (Path(stm.__file__).parent / "assets").iterdir()) < 25e6


def test_bundled_returns_independent_trainable_copies():
    copies = [stm.bundled("grey"), stm.bundled("grey"), storage.get_shared_model("grey")]
    addresses = [t.data_ptr() for prior in copies for t in prior.state_dict().values()]
    assert len(set(addresses)) == len(addresses)
    assert all(parameter.requires_grad for parameter in copies[0].parameters())


def test_load_prefers_file_over_bundled_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert stm.load("bicubic-x3").scale == 3
    stm.save(stm.GaussianMixture(1, 1), "bicubic-x3")
    assert isinstance(stm.load("bicubic-x3"), stm.GaussianMixture)


def test_repeated_saves_give_identical_bytes(tmp_path):
    model = make_random_model(3, 4, 2.5)
    for index in range(12):
        stm.save(model, tmp_path / str(index))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("name", "keys", "changes"),
    [
        ("v1-mixture", ["config"], {"batch_shape": [1000, 1000]}),
        ("format-3/gated-grey", ["gate"], {"width": 1024}),
        ("format-3/gated-grey", ["gate"], {"size": 64, "stride": 1}),
        ("v1-prior", ["model", "config"], {"n_components": 2000, "dim": 3, "structure": "diag"}),
        ("v1-joint", ["config"], {"scale": 16}),
    ],
)
def test_oversized_header_is_rejected_before_construction(tmp_path, monkeypatch, name, keys, changes):
    content = node = read_migrated(FIXTURES / f"{name}.safetensors", archive.MODEL_FORMAT)
    for key in keys:
        node = node[key]
    node.update(changes)
    archive.write(tmp_path / "model", archive.MODEL_FORMAT, content)
    monkeypatch.setattr(torch.nn.Module, "__init__", lambda _: pytest.fail("a module was constructed"))
    with pytest.raises(ValueError, match="sizes in its header exceed"):
        stm.load(tmp_path / "model")


def test_repeated_tensor_reference_is_rejected(tmp_path):
    content = json.dumps({"dict": [["state", [{"tensor": "x"}] * 2]]})
    metadata = {"format": archive.MODEL_FORMAT, "format_version": str(archive.VERSION), "content": content}
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "model", metadata)
    with pytest.raises(ValueError, match="damaged"):
        archive.read(tmp_path / "model", archive.MODEL_FORMAT)
