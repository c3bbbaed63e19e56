"""The optimizer loop common to PALM, iPALM, SPRING and iSPRING."""

import difflib
import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from stm.numerics.transfers import cast_like, copy_to_device
from stm.optim import arguments
from stm.optim.block import (
    Block,
    Metric,
    Prox,
    StateLayout,
    Vector,
    add,
    assign_tensors,
    clone_tensors,
    has_value,
    norm,
    subtract,
)
from stm.optim.closure import Closure, ClosureModules, StepSkipped
from stm.optim.estimators import Estimate, Estimator, Exact
from stm.optim.geometry import Geometry
from stm.optim.lipschitz import estimate_lipschitz
from stm.optim.loader_batches import LOADER_STATE, LoaderBatch, measure_loader_batch

_DIAGNOSTIC_KEYS = ("step_size", "gradient_norm")
_STEP_STATE = StateLayout(vectors=("previous",), scalars=(*_DIAGNOSTIC_KEYS, "curvature", "noise"))
_AVERAGING_STATE = StateLayout(vectors=("iterate_offset",), numbers={"averaged_steps": 0.0})
_CALLABLE_OPTIONS = ("prox", "metric")
_RUN_KEYS = {"sweeps", "sampling"}  # in each group: the step count, and the estimator's settings
# Saved gradients are invalid if one of these differs.
_FIXED_SETTINGS = ("estimator", "n_samples", "batch_size")
# The keys that torch, its schedulers and Lightning add to a parameter group.
_EXTERNAL_GROUP_KEYS = {"params", "param_names", "name", "initial_lr", "max_lr", "min_lr", "swa_lr"}


class AlternatingOptimizer(Optimizer):
    """Minimise H(x₁, …, x_m) + Σ f_i(x_i) by a proximal gradient step on each parameter group in turn.

    Step k = 1, 2, … updates each block x, with w = (k − 1) / (k + 2), by

        y = x + α w (x − x_previous)
        z = x + β w (x − x_previous)
        x ← prox(y − (lr / τ) P g(z), lr / τ)

    where g is the estimator's gradient for this block, with the earlier blocks already updated.

    Args:
        params: Tensors, which form one block, or one dict for each block, overriding the options below.
        estimator: The source of g.
        lr: The factor on 1 / τ, as a number or a tensor with one element.
        alpha: The inertia α of the point that the step starts from.
        beta: The inertia β of the point where the gradient is taken.
        prox: The proximal operator `(x, step) -> x` of f, applied to each tensor of the block.
        lipschitz: τ. If None it is estimated, which takes further evaluations of the closure.
        metric: The linear, positive definite map P from a list of gradients to a list of directions.
            It is called while the parameters hold z. Or a `Geometry`, which needs a `lipschitz`.
        decay: The number of steps after which a step on a small batch is half as long: lr is divided by
            1 + (1 − b / n)(k − 1) / decay. None disables the decay.
        forget: SARAH's forgetting factor in [0, 1], or "auto" to estimate the one of minimum variance.
            The default is 0, the published recursion, and "auto" for closures with their own batches.
        growth: The growth of SARAH's batch per step, as a fraction of `batch_size`, up to 16 times that size.
        averaging: With `decay`, the parameters hold a running average of the iterates x between steps, which
            spans about this fraction of the run. None disables it.
        boost: With `averaging`, which removes the added noise, steps on small batches of indices are this
            many times as long: lr is multiplied by 1 + (1 − b / n)(boost − 1).
    """

    # Makes a GradScaler call `step`, which then explains why it cannot be used.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        estimator: Estimator,
        *,
        lr: float | Tensor,
        alpha: float,
        beta: float,
        prox: Prox | None = None,
        lipschitz: float | None = None,
        metric: Metric | Geometry | None = None,
        decay: float | None = None,
        forget: float | str | None = None,
        growth: float = 0.0,
        averaging: float | None = None,
        boost: float = 1.0,
    ) -> None:
        self.estimator = estimator
        self._modules, self._has_zeroed_grad = ClosureModules(), False
        options: dict[str, Any] = {"lr": lr, "alpha": alpha, "beta": beta, "lipschitz": lipschitz}
        options |= {"decay": decay, "forget": forget, "growth": growth}
        options |= {"averaging": averaging, "boost": boost}
        super().__init__(params, {**options, "prox": prox, "metric": metric})

    @property
    def sweeps(self) -> int:
        """The number of completed steps."""
        return self.param_groups[0]["sweeps"]

    @sweeps.setter
    def sweeps(self, count: int) -> None:
        for group in self.param_groups:
            group["sweeps"] = count

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        sweeps = self.sweeps if self.param_groups else 0
        is_shared = isinstance(param_group, dict) and "sweeps" in param_group  # with another optimizer
        super().add_param_group(dict(param_group) if is_shared else param_group)
        try:
            _check_keys(self.param_groups[-1], _EXTERNAL_GROUP_KEYS | self.defaults.keys())
            _check_group(self.param_groups[-1])
            self.estimator.check_fits(self._get_trainable_params())
        except TypeError, ValueError:
            self.param_groups.pop()
            raise
        self.param_groups[-1] |= {"sweeps": sweeps, "sampling": self.estimator.get_settings()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in any torch optimizer. `step` does not need it."""
        self._has_zeroed_grad = True
        super().zero_grad(set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[..., Any] | None = None, *, wait: bool = True) -> Tensor | None:  # type: ignore[override]
        """Update every block once, and return the loss at the first block's point z.

        If the closure raises or is interrupted, the parameters and the state are restored. The same holds if
        the loss or its gradient is not finite, which raises a FloatingPointError. A parameter without a
        gradient is not updated.

        Args:
            closure: Returns the loss, or None to skip the step, which then returns None.
            wait: With False, the step never synchronises with a GPU. The check for NaN, a `Geometry`'s
                repair and SARAH's decision to skip its correction are deferred to the next step with True.
        """
        self._reject_grad_scaler()
        params = self._get_trainable_params()
        if closure is None and not any(group["lr"] for group in self.param_groups):
            # `torch.distributed.checkpoint` makes this call to create the state that it loads into.
            self._allocate_state(
                self._create_blocks(Closure(lambda: None, False, params, self._modules), wait)
            )
            return None
        takes_indices = self._takes_indices(closure)
        assert closure is not None
        if not params:
            raise ValueError("no parameter requires grad: create them with requires_grad=True")
        step_closure = Closure(closure, takes_indices, params, self._modules)
        blocks = self._create_blocks(step_closure, wait)
        try:
            estimates = self._update_blocks(blocks, step_closure, wait)
        except StepSkipped:
            return None
        for block, estimate in zip(blocks, estimates, strict=True):
            for write in block.deferred_writes:
                write()
            if wait and block.geometry and block.geometry.repair(estimate.samples[0].gradient, estimate.rows):
                for param in block.params:  # the state is stale after a repair
                    self.state[param] = {k: v for k, v in self.state[param].items() if k in _DIAGNOSTIC_KEYS}
        for frozen in [param for param in self.state if not param.requires_grad]:
            del self.state[frozen]  # it would be stale when the parameter is unfrozen
        self._allocate_state(blocks)
        self.sweeps += 1
        return estimates[0].loss

    def _reject_grad_scaler(self) -> None:
        if vars(self).pop("found_inf", None) is not None:  # `GradScaler.step` sets this attribute
            raise RuntimeError(
                f"{type(self).__name__} evaluates its closure several times in a step, which a GradScaler "
                "does not support: call optimizer.step(closure) directly, under bfloat16 autocast or none "
                "(in Lightning, precision='bf16-mixed' or '32-true')"
            )
        self._step_supports_amp_scaling = False  # while it is True, Lightning refuses to clip gradients

    def _create_blocks(self, closure: Closure, wait: bool) -> list[Block]:
        blocks = (Block(i, group, self.state, closure, wait) for i, group in enumerate(self.param_groups))
        return [block for block in blocks if block.params]

    def _allocate_state(self, blocks: list[Block]) -> None:
        for block in blocks:
            block.allocate_state(_STEP_STATE)
            block.allocate_state(self.estimator.describe_state(block))
            if not isinstance(self.estimator, Exact):
                if block.group["averaging"]:
                    block.allocate_state(_AVERAGING_STATE)
                if block.geometry:
                    block.allocate_state(LOADER_STATE)

    def _update_blocks(self, blocks: list[Block], closure: Closure, wait: bool) -> list[Estimate]:
        """Update the parameters and queue the writes to the state, or restore the parameters and raise."""
        params = closure.params
        start = dict(zip(params, clone_tensors(params), strict=True))
        has_earlier_gradients = self._has_zeroed_grad and any(param.grad is not None for param in params)
        self._has_zeroed_grad = False
        try:
            estimates = [
                self._update_block(block, [start[param] for param in block.params]) for block in blocks
            ]
            # In torch, a closure that calls `backward` without `zero_grad` adds to the earlier gradients.
            if has_earlier_gradients and closure.has_set_grad and not self._has_zeroed_grad:
                raise RuntimeError(
                    f"{type(self).__name__} cannot use gradients accumulated before step(), because it "
                    "evaluates each batch at several points: set accumulate_grad_batches=1 and enlarge the "
                    "batch, or call backward() on each micro-batch inside the closure"
                )
            if wait:
                self._require_finite({"a parameter": params})
        except BaseException:
            assign_tensors(params, list(start.values()))
            raise
        finally:
            self._has_zeroed_grad = False
            closure.restore_buffers()
            for param in params:
                param.grad = None  # the closure's last gradient may be from a probe point
            for block in blocks:
                block.notify_geometry(None)
        return estimates

    def _update_block(self, block: Block, start: Vector) -> Estimate:
        """Take one block's step from the parameter values `start`. The result's `rows` is for a repair."""
        group, offset = block.group, block.get_state("iterate_offset")
        x = add(start, offset) if offset else start
        velocity = subtract(x, block.get_state("previous") or x)
        alpha, beta = (group[inertia] * (self.sweeps / (self.sweeps + 3)) for inertia in ("alpha", "beta"))

        block.set_point(add(x, velocity, beta))
        estimate, batch = self._estimate_gradient(block)
        if block.synchronises:
            self._require_finite({"the loss": [estimate.loss], "the gradient": estimate.gradient})
        factor = _compute_step_factor(block, self.sweeps, estimate.unseen, batch)
        if batch and block.geometry and estimate.samples[0].rows:
            direction = block.geometry.compute_decayed_direction(estimate.gradient, batch.rows, factor)
        else:
            direction = block.precondition(estimate.gradient, estimate.rows)
        lr, tau = group["lr"] * factor, group["lipschitz"] or estimate_lipschitz(block, estimate, direction)
        like = tau if isinstance(tau, Tensor) else x[0]
        step = (cast_like(lr, like).reshape(()) if isinstance(lr, Tensor) else like.new_full((), lr)) / tau
        y = block.point if alpha == beta else add(x, velocity, alpha)
        iterate = block.restore_unused(block.compute_prox_step(y, direction, step), start)
        if offset or (block.is_averaged and estimate.unseen):
            iterate = _update_average(
                block, start, iterate, estimate.unseen, batch.relative_size if batch else 1
            )
        assign_tensors(block.params, iterate)

        block.set_state("previous", block.restore_unused(x, start))
        block.set_scalar_state("step_size", step)
        block.set_scalar_state("gradient_norm", norm(estimate.gradient))
        return replace(estimate, rows=batch.effective_rows) if batch else estimate

    def _estimate_gradient(self, block: Block) -> tuple[Estimate, LoaderBatch | None]:
        """Return the block's gradient, and the closure's own batch if a geometry can measure it."""
        if block.takes_indices or not block.geometry or isinstance(self.estimator, Exact):
            return self.estimator(block, self.sweeps), None
        evaluation = block.evaluate(None)
        batch = measure_loader_batch(block, evaluation, self.sweeps, self.estimator.batch_size)
        if not batch.is_regular:
            return Estimate(evaluation.loss, evaluation.gradient, [evaluation], 0, batch.rows, 1.0), batch
        block.pending_evaluation = evaluation
        return self.estimator(block, self.sweeps), batch

    def _require_finite(self, vectors: dict[str, Vector]) -> None:
        # 0·x is NaN exactly where x is not finite, and its sum cannot overflow.
        flags = [(name, (0 * t).sum()) for name, tensors in vectors.items() for t in tensors]
        device = self._get_trainable_params()[0].device
        values = torch.stack([copy_to_device(flag, device) for _, flag in flags]).tolist()
        for (name, _), value in zip(flags, values, strict=True):
            if value != 0:
                raise FloatingPointError(
                    f"{name} became NaN or infinite in step {self.sweeps + 1}, which was undone: "
                    "check the data for NaN, or lower lr"
                )

    def diagnostics(self) -> list[dict[str, Tensor]]:
        """Return each block's last `step_size` lr / τ and `gradient_norm` ‖g‖, as 0-d tensors.

        A block that has not taken a step has an empty dict.
        """
        results: list[dict[str, Tensor]] = []
        for group in self.param_groups:
            states = (self.state.get(param, {}) for param in group["params"])
            state: dict[str, Tensor] = next((state for state in states if has_value(state, "step_size")), {})
            results.append({key: state[key] for key in _DIAGNOSTIC_KEYS if key in state})
        return results

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resumes this run, with None for the callables `prox` and `metric`."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group |= dict.fromkeys(_CALLABLE_OPTIONS)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume a saved run with its options and seed, keeping this optimizer's callables."""
        state_dict = _upgrade_state_dict(state_dict, self.param_groups)
        saved, current = (
            dict(state_dict["param_groups"][0].get("sampling", {})),
            self.estimator.get_settings(),
        )
        for key in _FIXED_SETTINGS:
            if saved.get(key) != current.get(key):
                raise ValueError(f"state_dict has {key}={saved.get(key)!r}, expected {current.get(key)!r}")
        callables = [{option: group[option] for option in _CALLABLE_OPTIONS} for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, options in zip(self.param_groups, callables, strict=True):
            group |= options
        del saved["estimator"]
        self.estimator = type(self.estimator)(**saved)

    def __getstate__(self) -> dict[str, Any]:
        transient = {"_modules": ClosureModules(), "_has_zeroed_grad": False}
        return {**super().__getstate__(), "estimator": self.estimator, **transient}

    def _get_trainable_params(self) -> Vector:
        return [param for group in self.param_groups for param in group["params"] if param.requires_grad]

    def _takes_indices(self, closure: Any) -> bool:
        if self.estimator.n_samples and _accepts_arguments(closure, "batch"):
            return True
        if self.estimator.takes_own_batches and _accepts_arguments(closure):
            return False
        if self.estimator.n_samples:
            example = "optimizer.step(lambda batch: loss_fn(model(x[batch]), y[batch]))"
        else:
            example = "optimizer.step(lambda: loss_fn(model(x), y))"
            example += "" if isinstance(self.estimator, Exact) else ", or n_samples to draw indices from"
        raise TypeError(f"{type(self).__name__} needs a closure like {example}")


def _compute_step_factor(block: Block, sweep: int, unseen: float, batch: LoaderBatch | None) -> float:
    """Return the factor on `lr` in step `sweep`, whose batch omits the fraction `unseen` of the samples."""
    group, elapsed_steps = block.group, batch.elapsed_steps if batch else sweep
    divisor = 1 + (unseen * elapsed_steps / group["decay"] if group["decay"] else 0)
    if batch:
        return batch.compute_step_factor(divisor)
    return (1 + unseen * (group["boost"] - 1) if block.is_averaged else 1) / divisor


def _update_average(block: Block, average: Vector, iterate: Vector, unseen: float, size: float) -> Vector:
    """Return the running `average` updated with `iterate`, from a batch of `size` times the typical size."""
    group, step_count = block.group, block.get_number("averaged_steps")
    span = group["averaging"] * unseen * step_count if block.is_averaged else 0
    average = [old.lerp(new, size / (size + span)) for old, new in zip(average, iterate, strict=True)]
    block.set_state("iterate_offset", subtract(iterate, average))
    block.set_numbers(averaged_steps=step_count + size)
    return average


def _upgrade_state_dict(state_dict: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert a state dict of release 0.3.0 or earlier. No other function knows their layouts.

    They hold `_RUN_KEYS` at the top level, and had no averaging. Other options that they lack take the values
    of the optimizer's current `groups`.
    """
    if _RUN_KEYS - state_dict.keys():
        return state_dict
    run = {key: state_dict[key] for key in _RUN_KEYS}
    upgraded = [
        {option: group[option] for option in ("decay", "forget", "growth")}
        | {"averaging": None, "boost": 1.0}
        | saved
        | run
        for group, saved in zip(cycle(groups), state_dict["param_groups"], strict=False)
    ]
    return {"state": state_dict["state"], "param_groups": upgraded}


def _accepts_arguments(closure: Any, *arguments: str) -> bool:
    try:
        inspect.signature(closure, annotation_format=Format.STRING).bind(*arguments)
    except TypeError:
        return False
    return True


def _check_keys(group: dict[str, Any], valid_keys: set[str]) -> None:
    for key in group.keys() - valid_keys - _RUN_KEYS:
        matches = difflib.get_close_matches(str(key), valid_keys, 1)
        hint = (
            f"did you mean {matches[0]!r}?"
            if matches
            else f"the options are {sorted(valid_keys - _EXTERNAL_GROUP_KEYS)}"
        )
        raise ValueError(f"a parameter group has the unknown key {key!r}: {hint}")


def _check_group(group: dict[str, Any]) -> None:
    if isinstance(lr := group["lr"], Tensor) and lr.numel() == 1:  # schedulers update a tensor lr in place
        arguments.check_number("lr", lr.item())
    else:
        group["lr"] = arguments.check_number("lr", lr)
    group["growth"] = arguments.check_number("growth", group["growth"])
    group["boost"] = arguments.check_positive("boost", group["boost"])
    if group["forget"] not in (None, "auto"):
        group["forget"] = arguments.check_number("forget, unless it is 'auto',", group["forget"], high=1)
    for inertia in ("alpha", "beta"):
        group[inertia] = arguments.check_number(inertia, group[inertia], high=1)
    for option in ("lipschitz", "decay", "averaging"):
        if group[option] is not None:
            group[option] = arguments.check_positive(option, group[option])
    if isinstance(group["metric"], Geometry) and group["lipschitz"] is None:
        raise ValueError("a block whose metric is a Geometry needs a number for lipschitz, got None")
    for option in _CALLABLE_OPTIONS:
        value = group[option]
        if isinstance(value, type):
            raise TypeError(f"{option} must be an instance: write {option}={value.__name__}()")
        if value is not None and not (callable(value) or option == "metric" and isinstance(value, Geometry)):
            raise TypeError(f"{option} must be callable or None, got {value!r}")
    if group["prox"] is not None and group["metric"] is not None:
        raise ValueError("a block cannot have both a prox and a metric: the prox is Euclidean")
    if group["prox"] is not None and group["averaging"] is not None:
        raise ValueError("a block cannot have both a prox and averaging: an average may violate a constraint")
    for param in group["params"]:
        if param.requires_grad and not param.is_floating_point():
            raise TypeError(f"params must be real floating-point tensors, got dtype {param.dtype}")
