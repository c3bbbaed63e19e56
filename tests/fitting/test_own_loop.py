"""`model.blocks()` in custom loops: with row indices, a DataLoader, Lightning and DDP."""

import copy

import pytest
import torch
from sklearn import datasets
from torch.utils.data import DataLoader

import stm
from stm.data.samples import Samples
from stm.fitting.registry import FitConfig
from stm.mixtures.fisher import BLOCK_OPTIONS
from stm.numerics.collectives import ProcessGroup
from stm.optim import ISPRING
from tests.helpers import compute_mean_log_prob, make_random_model

TRUE_MODEL = make_random_model(3, 4, 4.0, spread=1.5).float()


def make_perturbed_problem(row_count=3000):
    """Return rows, and a model whose likelihood is at least 0.3 nats below that of `TRUE_MODEL`."""
    x, model = TRUE_MODEL.sample(row_count, torch.Generator().manual_seed(0)), stm.StudentTMixture(3, 4)
    stm.initialise(model, x, starts=1, distributed=False)
    model.scatter_root.data.mul_(2)
    assert compute_mean_log_prob(model, x) < compute_mean_log_prob(TRUE_MODEL, x) - 0.3
    return x, model


def run_custom_loop(model, x, step_count, batch_size=None):
    optimizer = ISPRING(model.blocks(), len(x), batch_size)
    for _ in range(step_count):
        optimizer.step(lambda rows: -model.log_prob(x[rows]).mean())


@pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])
def test_custom_loop_matches_fit_on_badly_scaled_columns(family):
    x, model = torch.tensor(datasets.load_wine().data), family(3, 13)
    stm.initialise(model, x, starts=1)
    fitted = copy.deepcopy(model)
    stm.fit(fitted, x, tol=1e-5)
    run_custom_loop(model, x, 60)
    assert compute_mean_log_prob(model, x) == pytest.approx(compute_mean_log_prob(fitted, x), abs=0.03)
    torch.testing.assert_close(model.variances, fitted.variances, rtol=0.1, atol=0)


def test_custom_loop_keeps_student_t_optimum_on_tied_columns():
    x, model = torch.tensor(datasets.load_digits().data[:300]), stm.StudentTMixture(2, 64)
    best_log_likelihood = stm.fit(model, x, starts=1, tol=1e-4).log_likelihood
    run_custom_loop(model, x, 25, len(x))
    assert compute_mean_log_prob(model, x) == pytest.approx(best_log_likelihood, abs=1e-3)


def test_custom_loop_and_fit_give_equal_parameters():
    x, model = make_perturbed_problem()
    fitted = copy.deepcopy(model.double())
    stm.fit(fitted, x, "ispring", batch_size=300, max_iter=15, tol=0)
    model.floor.copy_(fitted.floor)
    run_custom_loop(model, x, 15, 300)
    torch.testing.assert_close(list(model.parameters()), list(fitted.parameters()))


def test_sarah_halves_optimality_gap_of_minibatch_estimator(monkeypatch):
    monkeypatch.setitem(BLOCK_OPTIONS, "averaging", None)  # it would remove most of the noise of both
    x, model = make_perturbed_problem()
    sarah, minibatch = (
        stm.fit(copy.deepcopy(model), x, "ispring", batch_size=100, max_iter=90, tol=0, estimator=name)
        for name in ("auto", "minibatch")
    )
    best_log_likelihood = stm.fit(model, x).log_likelihood
    assert best_log_likelihood - sarah.log_likelihood < (best_log_likelihood - minibatch.log_likelihood) / 2


def test_custom_loop_trains_from_data_loader():
    x, model = make_perturbed_problem()
    optimizer = ISPRING(model.blocks(), batch_size=300)
    for _ in range(4):
        for batch in DataLoader(x, 300, shuffle=True):
            optimizer.step(lambda batch=batch: -model(batch).mean())
    assert compute_mean_log_prob(model, x) > compute_mean_log_prob(TRUE_MODEL, x) - 0.02


@pytest.mark.parametrize(
    ("order", "sizes", "epoch_count"),
    [
        ("random", [1024] * 2 + [1], 6),
        ("random", [1, 700, 9, 2, 1337], 6),
        ("class", 128, 3),
        ("column", 256, 6),
    ],
)
def test_loader_loop_matches_fit_for_any_batch_sizes_and_order(order, sizes, epoch_count):
    x, labels = TRUE_MODEL.mixture().detach().sample_with_labels(2049, torch.Generator().manual_seed(0))
    x, model = x.float(), stm.GaussianMixture(1 if order == "column" else 3, 4)
    stm.initialise(model, x, starts=4)
    expected = stm.fit(copy.deepcopy(model), x).log_likelihood
    x = x[{"random": slice(None), "class": labels.argsort(), "column": x[:, 0].argsort()}[order]]
    optimizer = ISPRING(model.blocks(), batch_size=1024)
    for batch in x.split(sizes) * epoch_count:
        optimizer.step(lambda batch=batch: -model.log_prob(batch).mean())
    assert compute_mean_log_prob(model, x) > expected - 0.05


def run_lightning(epochs, checkpoint_path=None, skipped_index=None, **options):
    """Return the trained module and its trainer."""
    import lightning

    class Density(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.x, self.mixture = make_perturbed_problem()

        def training_step(self, batch, index):
            return None if index == skipped_index else -self.mixture(batch).mean()

        def configure_optimizers(self):
            return ISPRING(self.mixture.blocks(), batch_size=300)

    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module, trainer = Density(), lightning.Trainer(max_epochs=epochs, accelerator="cpu", **options)
    trainer.fit(module, DataLoader(module.x, 300), ckpt_path=checkpoint_path)
    return module, trainer


def test_lightning_gradient_accumulation_raises():
    with pytest.raises(RuntimeError, match="accumulate_grad_batches=1"):
        run_lightning(1, accumulate_grad_batches=4)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_lightning_skips_batch_without_loss_and_clips_under_autocast():
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1e6, "limit_train_batches": 3}
    assert run_lightning(1, skipped_index=1, **options)[1].optimizers[0].sweeps == 2


def test_lightning_trains_and_resumes_exactly(tmp_path):
    run_lightning(1)[1].save_checkpoint(tmp_path / "first")
    (uninterrupted, _), (resumed, _) = run_lightning(3), run_lightning(3, tmp_path / "first")
    assert (
        compute_mean_log_prob(uninterrupted.mixture, uninterrupted.x)
        > compute_mean_log_prob(TRUE_MODEL, uninterrupted.x) - 0.02
    )
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def run_data_parallel_loop(rank=None):
    """Train on half of every batch in process `rank` of two, or on all of it if `rank` is None."""
    x, model = make_perturbed_problem(1200)
    model.double()
    wrapped = model if rank is None else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = ISPRING(model.blocks(), batch_size=100)
    for step, batch in enumerate(x.split([100] * 5 + [10, 190] + [100] * 5)):
        shard = batch if rank is None else batch.chunk(2)[rank]

        def closure(rows=shard, calls_backward=step % 2):
            loss = -wrapped(rows).mean()
            if calls_backward:
                loss.backward()
            return loss

        optimizer.step(closure)
    return model.state_dict()


def test_infinite_row_raises_and_leaves_state_unchanged():
    x, model = make_perturbed_problem()
    optimizer = ISPRING(model.blocks())
    for _ in range(3):
        optimizer.step(lambda: -model(x).mean())
    before, x[0, 0] = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"])), torch.inf
    with pytest.raises(FloatingPointError, match="the loss became NaN"):
        optimizer.step(lambda: -model(x).mean())
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)


def test_auto_selects_ispring_on_many_rows_except_in_inference_mode():
    x, options = torch.randn(2100, 2), {"batch_size": 100, "max_iter": 2, "starts": 1}
    assert stm.fit(stm.GaussianMixture(2, 2), x, **options).method == "ispring"
    with torch.inference_mode():
        assert stm.fit(stm.GaussianMixture(2, 2), x, **options).method == "online"


@pytest.mark.parametrize(
    ("row_count", "dim", "expected"),
    [(500_000, 16, "mmf"), (2_000_000, 16, "ispring"), (300_000, 63, "ispring")],
)
def test_auto_selects_mmf_only_if_passes_are_fast(row_count, dim, expected):
    model, rows = stm.GaussianMixture(10, dim), torch.zeros(dim).expand(row_count, dim)
    samples = Samples(rows, None, dim, rows.dtype, ProcessGroup(rows.device))
    assert FitConfig.from_arguments(model, "auto", None, 0, "auto").resolve(samples).method == expected


def test_sarah_evaluates_each_row_once_in_first_pass_only():
    x, model = make_perturbed_problem()
    history = stm.fit(model, x, "ispring", batch_size=150, max_iter=40, tol=0).history
    assert history[1].rows_seen == len(x) and history[3].rows_seen > 2 * len(x)
