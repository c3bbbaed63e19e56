"""The implementation of `stm train`, in one process or under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import typer

import stm
from stm.cli.options import resolve_device
from stm.cli.terminal import INPUT_ERRORS, forward_log_messages, print_error, print_result, show_progress
from stm.cli.training.plan import TrainingOptions, TrainingPlan, make_plan
from stm.numerics.collectives import ProcessGroup
from stm.training.sizing import ModelOptions, is_array_file, open_rows

_STOP_MESSAGES = {
    "converged": "converged",
    "early_stopping": "stopped gaining on the validation data",
    "max_iter": "finished",
    "max_seconds": "ran out of time",
}


def run_training(options: TrainingOptions, model_options: ModelOptions, device: str | None) -> None:
    with _join_process_group(resolve_device(device)) as process_group:
        plan = _broadcast_plan(options, model_options, process_group)
        model = plan.model.to(process_group.device)
        with (
            show_progress("training", process_group.is_main_rank) as update,
            forward_log_messages("stm.training"),
        ):
            results = stm.train(
                model,
                _select_shard(plan.data, process_group),
                options.method,
                max_iter=options.max_iter,
                max_seconds=options.max_seconds,
                tune=options.tune,
                sigma=plan.sigma,
                from_scratch=options.from_scratch,
                validation=_select_shard(plan.validation, process_group) if plan.validation else None,
                seed=options.seed,
                callbacks=[
                    lambda _, record: update(_compute_progress(record, options), _format_status(record))
                ],
                logdir=options.logdir,
                checkpoint=options.checkpoint,
            )
        if process_group.is_main_rank:
            stm.save(model, options.out)
            for result in results:
                print_result(_format_summary(result))
            print_result(f"wrote {options.out}")


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Initialise the process group if torchrun started this process."""
    if "LOCAL_RANK" not in os.environ:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    # An optimizer would import this later, and its default arguments would then keep the group's threads
    # alive, which can abort the process at exit.
    import_module("torch.distributed.nn")
    # The timeout is long because rank 0 reads every image first. torchrun handles crashed ranks.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1))
    try:
        yield ProcessGroup.from_default_group(device)
    finally:
        dist.destroy_process_group()


def _broadcast_plan(
    options: TrainingOptions, model_options: ModelOptions, process_group: ProcessGroup
) -> TrainingPlan:
    """Build the plan on rank 0 and broadcast it, so that an error is printed once and ends all ranks."""
    plan = None
    if process_group.is_main_rank:
        try:
            plan = make_plan(options, model_options)
        except INPUT_ERRORS as error:
            print_error(error)
    received_plan = process_group.broadcast_object(plan)
    if not isinstance(received_plan, TrainingPlan):
        raise typer.Exit(1)
    return received_plan


def _select_shard(entries: list[Any], process_group: ProcessGroup) -> Any:
    """Return this rank's shard of the rows or files."""
    if is_array_file(entries[0]):
        return np.array_split(open_rows(entries[0]), process_group.size)[process_group.rank]
    # With fewer files than ranks, every rank samples its own patches from all files.
    return (
        entries[process_group.rank :: process_group.size] if len(entries) >= process_group.size else entries
    )


def _compute_progress(record: stm.Record, options: TrainingOptions) -> float:
    """Return the completed fraction of the current phase. `max_seconds` does not apply to tuning."""
    seconds = options.max_seconds if record.psnr is None else None
    return max(record.iteration / record.max_iter, record.seconds / (seconds or torch.inf))


def _format_status(record: stm.Record) -> str:
    return f"{'fitting' if record.psnr is None else 'tuning'}: {_format_metrics(record)}"


def _format_metrics(record: stm.Record) -> str:
    if record.psnr is not None:
        return f"{record.psnr:.2f} dB on the training crops"
    return _format_likelihoods(record)


def _format_likelihoods(report: stm.Record | stm.FitResult) -> str:
    held_out = report.held_out_log_likelihood
    return f"{report.log_likelihood:.2f} nats" + ("" if held_out is None else f", {held_out:.2f} held out")


def _format_summary(result: stm.FitResult) -> str:
    last = result.history[-1]
    metrics = _format_metrics(last) if result.method == "tune" else _format_likelihoods(result)
    stop_message = f"{_STOP_MESSAGES[result.reason]} at step {last.iteration} ({last.seconds:.1f} s)"
    return f"{result.method} {stop_message}: {metrics}"
