import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import stm
from stm.mixtures.density import Density
from stm.monitoring import board
from stm.monitoring.board import TensorBoard
from stm.training.previews import ImageTensorBoard
from tests.helpers import fit_small_prior, load_photo, make_random_model


def load_events(directory):
    return EventAccumulator(str(directory), {"scalars": 0, "images": 0, "histograms": 0}).Reload()


def get_steps(events):
    return [event.step for event in events]


def decode_image(event):
    return np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))


def make_record(step):
    return stm.Record(step, 100, seconds=1.0, rows_seen=step, log_likelihood=-1.0)


@pytest.fixture(autouse=True)
def log_only_first_and_last_images(monkeypatch):
    monkeypatch.setattr(board, "_MIN_IMAGE_INTERVAL_SECONDS", 1e9)


def test_fit_logs_its_history(tmp_path):
    x, model = make_random_model(2, 3, nu=4.0).sample(300).float(), stm.StudentTMixture(2, 3)
    max_nus = []  # the final model is the best one, which need not be the last logged one
    options = {
        "max_iter": 30,
        "tol": 0,
        "callbacks": [lambda model, _: max_nus.append(model.nu.max().item())],
    }
    result = stm.fit(model, x, "ispring", validation=x[:50], logdir=tmp_path, **options)
    log = load_events(tmp_path)
    expected = {
        "log_likelihood/training": [r.log_likelihood for r in result.history],
        "log_likelihood/held_out": [r.held_out_log_likelihood for r in result.history],
        "throughput/rows_per_second": [r.throughput for r in result.history],
    }
    assert len(result.history[0].blocks) > 1
    for block in result.history[0].blocks:
        for name in ("step_size", "gradient_norm"):
            expected[f"{name}/{block}"] = [r.blocks[block][name] for r in result.history]
    for tag, values in expected.items():
        assert [event.value for event in log.Scalars(tag)] == pytest.approx(values)
    assert log.Histograms("components/weights")[-1].histogram_value.sum == pytest.approx(1)
    max_log10_nu = log.Histograms("components/log10_nu")[-1].histogram_value.max
    assert 10**max_log10_nu == pytest.approx(max_nus[-1], rel=1e-3)
    assert get_steps(log.Images("samples")) == get_steps(log.Images("eigenvectors")) == [10, 30]


def test_eigenvector_and_sample_images_show_dominant_direction(tmp_path):
    prior = stm.PatchPrior(stm.GaussianMixture(1, 15, zero_mean=True))
    edge = torch.tensor([1.0, 1, -1, -1]).repeat(4)
    direction = prior.encode(edge)
    scatter = 1e-3 * torch.eye(15) + direction.outer(direction)
    prior.model = stm.GaussianMixture.from_parameters([1.0], torch.zeros(1, 15), scatter[None])
    with ImageTensorBoard(tmp_path) as callback:
        callback(prior, make_record(1))
    for tag, min_correlation in (("eigenvectors", 0.999), ("samples", 0.9)):
        tile = decode_image(load_events(tmp_path).Images(tag)[0])[2:34:8, 2:34:8, 0].flatten()
        assert abs(np.corrcoef(tile, edge.numpy())[0, 1]) > min_correlation


@pytest.mark.parametrize("kind", ["prior", "colour", "volume", "joint", "paired"])
def test_image_models_log_restored_image(tmp_path, kind):
    image = load_photo(48, colour=kind == "colour")
    volume = torch.stack([load_photo(16, top=100 + i) for i in range(8)], 2)
    model, data = {
        "prior": (stm.PatchPrior(stm.StudentTMixture(2, 15, True)), image),
        "colour": (stm.PatchPrior(stm.GaussianMixture(2, 24, True), channels=3), image),
        "volume": (stm.PatchPrior(stm.StudentTMixture(2, 26, True), ndim=3), volume),
        "joint": (stm.JointModel(3, 2), image),
        "paired": (stm.JointModel(2, 1, paired=True), [(image, torch.nn.functional.avg_pool2d(image, 2))]),
    }[kind]
    validation = data if kind in ("volume", "paired") else None
    stm.fit(model, data, "em", max_iter=2, tol=0, batch_size=100, validation=validation, logdir=tmp_path)
    log = load_events(tmp_path)
    assert 23 < log.Scalars("validation/psnr")[-1].value < 45  # the noisy crop has 20.2 dB
    assert {tag.split("/")[0] for tag in log.Tags()["images"]} == {"eigenvectors", "samples", "validation"}


def test_preview_shows_degraded_restored_and_clean_crops(tmp_path):
    image = load_photo(32, top=300)
    stm.fit(fit_small_prior(), load_photo(), "em", max_iter=1, validation=image, logdir=tmp_path)
    log = load_events(tmp_path)
    row = decode_image(log.Images("validation/image")[-1])[2:-2:2, :, 0] / 255
    degraded, restored, clean = (row[:, 2 + 66 * i : 66 * (i + 1) : 2] for i in range(3))
    assert np.corrcoef(clean.ravel(), image.flatten())[0, 1] > 0.99
    before, after = (-10 * np.log10(np.mean((x - clean) ** 2)) for x in (degraded, restored))
    assert after > before + 3 and log.Scalars("validation/psnr")[-1].value == pytest.approx(after, abs=0.5)


def test_image_logging_is_throttled_by_its_duration(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def render_slowly(*_):
        clock.now += 1
        yield "samples", torch.zeros(3, 2, 2)

    monkeypatch.setattr(board, "time", clock)
    monkeypatch.setattr(board, "_MIN_IMAGE_INTERVAL_SECONDS", 5.0)
    monkeypatch.setattr(board.gallery, "render_density", render_slowly)
    with TensorBoard(tmp_path) as callback:
        for step in range(1, 11):
            callback(make_random_model(1, 1), make_record(step))
            clock.now += 5
    assert get_steps(load_events(tmp_path).Images("samples")) == [1, 5, 9, 10]


def test_tuning_and_fit_use_disjoint_tags(tmp_path):
    prior = fit_small_prior(n_components=2)
    stm.fit(prior, load_photo(32), "em", max_iter=1, logdir=tmp_path)
    result = stm.tune(prior, load_photo(32), max_iter=11, batch_size=1, logdir=tmp_path)
    log = load_events(tmp_path)
    assert [e.value for e in log.Scalars("tuning/psnr")] == pytest.approx([r.psnr for r in result.history])
    assert get_steps(log.Scalars("validation/psnr")) == [1]
    first, last = log.Scalars("tuning/validation_psnr")
    assert first.value != last.value


def test_user_writer_stays_open_and_global_rng_is_unchanged(tmp_path):
    prior, writer = fit_small_prior(n_components=2), SummaryWriter(tmp_path)
    state = torch.get_rng_state()
    with ImageTensorBoard(writer=writer, validation=DataLoader(load_photo(32), shuffle=True)) as callback:
        callback(prior, make_record(1))
    assert torch.equal(state, torch.get_rng_state())
    assert writer.file_writer is not None and get_steps(load_events(tmp_path).Images("validation/image")) == [
        1
    ]
    stm.fit(stm.GaussianMixture(1, 1), torch.randn(9, 1), "em", max_iter=2, tol=0, writer=writer)
    assert get_steps(load_events(tmp_path).Scalars("log_likelihood/training")) == [1, 1, 2]
    writer.close()


def test_resumed_run_logs_no_duplicate_steps(tmp_path):
    x, path = torch.randn(50, 1), tmp_path / "run"

    def run_fit(max_iter):
        stm.fit(
            stm.GaussianMixture(2, 1), x, "em", max_iter=max_iter, tol=0, logdir=tmp_path, checkpoint=path
        )

    run_fit(2)
    early_checkpoint = path.read_bytes()
    run_fit(4)
    path.write_bytes(early_checkpoint)  # simulates a kill between two checkpoint writes
    run_fit(5)
    assert get_steps(load_events(tmp_path).Scalars("log_likelihood/training")) == [1, 2, 3, 4, 5]
    server_log = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert get_steps(server_log.Tensors("log_likelihood/training")) == [1, 2, 3, 4, 5]


def test_density_without_sampling_logs_only_scalars(tmp_path):
    class MinimalDensity(Density):
        def __init__(self):
            super().__init__(3)
            self.width = torch.nn.Parameter(torch.ones(()))
            self.fitted.fill_(True)

    with ImageTensorBoard(tmp_path) as callback:
        callback(stm.PatchPrior(MinimalDensity()), make_record(1))
    log = load_events(tmp_path)
    assert get_steps(log.Scalars("log_likelihood/training")) == [1] and not log.Tags()["images"]
