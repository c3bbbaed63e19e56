"""Worker processes and timers for benchmark_gpu.py.

Each implementation has its own process, so that all compile in parallel and a failure affects only one.
"""

import multiprocessing
import signal
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch

from stm.kernels import dispatch

REPEAT_SECONDS = 0.25  # how long `time_call` repeats a fast call
SINGLE_RUN_SECONDS = 0.7  # a slower call is not repeated
KILL_DELAY = 10.0  # seconds after a timeout, for a worker that is blocked in native code


class Measurement(NamedTuple):
    seconds: float | None = None
    quality: float | None = None  # an error, a log-likelihood or a PSNR
    note: str = ""
    status: str = "ok"  # or "timeout", where `seconds` is a lower bound, or "failed"


class Job(NamedTuple):
    """`function(*arguments)` returns a `Measurement`, and runs in the process named `worker`."""

    worker: str
    function: Callable
    arguments: tuple = ()
    warm_up_arguments: tuple | None = ()  # () means `arguments`, and None no warm-up


class JobTimeout(BaseException):
    """Not an `Exception`, which the peers' fallback paths would catch."""


@cache
def get_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def read_clock() -> float:
    """Return the wall time after the device has finished its queued work."""
    if get_device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(call: Callable, timeout: float | None = None) -> tuple[float, object]:
    """Return the median seconds of the later half of the runs, and the last result.

    `timeout` replaces the job's own, and applies to each run.
    """
    times = []
    while sum(times) < REPEAT_SECONDS or len(times) < 4 and sum(times) < SINGLE_RUN_SECONDS:
        if timeout:
            signal.setitimer(signal.ITIMER_REAL, timeout)
        start = read_clock()
        result = call()
        times.append(read_clock() - start)
    if timeout:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return statistics.median(times[len(times) // 2 :]), result


def _raise_timeout(*_):
    raise JobTimeout


def run_job(function: Callable, arguments: tuple, deadline: float) -> tuple[Measurement, dict[str, str]]:
    """Run a job until `deadline`, a `time.time()`. Also return this process's kernel fallbacks."""
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, _raise_timeout)
    torch.manual_seed(0)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3))
        try:
            measurement = function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            read_clock()  # a stopped job's queued work must not delay the next
    except JobTimeout:
        measurement = Measurement(note="timed out", status="failed")
    except Exception as error:
        message = " ".join(str(error).split())[:160]
        measurement = Measurement(note=f"{type(error).__name__}: {message}", status="failed")
    with suppress(RuntimeError):  # after a CUDA error, which the measurement reports
        torch.cuda.empty_cache()
    return measurement, dispatch.get_fallbacks(get_device())


class Workers:
    """Named pools of processes, which start on first use and keep their caches between jobs."""

    def __init__(self) -> None:
        self._pools = {}
        self.fallbacks: dict[str, str] = {}

    def start(self, name: str, process_count: int = 1):
        if name not in self._pools:
            self._pools[name] = multiprocessing.get_context("spawn").Pool(process_count)
        return self._pools[name]

    def stop(self, *names: str) -> None:
        for name in self._pools.keys() & names if names else list(self._pools):
            self._pools.pop(name).terminate()

    def submit(self, job: Job, timeout: float) -> Callable[[], Measurement]:
        """Queue `job`, and return a function that waits for its measurement."""
        deadline, pool = time.time() + timeout, self.start(job.worker)
        pending = pool.apply_async(run_job, (job.function, job.arguments, deadline))

        def wait_for_measurement() -> Measurement:
            try:
                measurement, fallbacks = pending.get(max(deadline + KILL_DELAY - time.time(), 0))
            except multiprocessing.TimeoutError:
                self.stop(job.worker)
                return Measurement(note="its process did not respond", status="failed")
            self.fallbacks |= fallbacks
            return measurement

        return wait_for_measurement
