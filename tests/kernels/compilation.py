"""Checks that every kernel compiles for an architecture, fits in shared memory and uses the tensor cores.

Each architecture has its own test file, because pytest-xdist distributes whole files.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# sm_80 has 163 KB, but uses the same tile sizes as sm_86 and sm_89.
MAX_SHARED_BYTES = {80: 99 * 1024, 86: 99 * 1024, 90: 227 * 1024}
# Hopper's wgmma needs tiles of 64 rows, which MMA_KERNELS need not have.
WGMMA_KERNELS = {
    *("_score_rows_kernel", "_sum_moments_kernel", "_screen_distances_kernel", "_rescore_kernel"),
    *("score_half_rows_kernel", "accumulate_half_rows_kernel"),
}
MMA_KERNELS = {
    *("_filter_patches_kernel", "_score_members_kernel", "_sum_member_moments_kernel"),
    *("embed_patches_kernel", "_convolve_kernel", "apply_heads_kernel", "_shrink_patches_kernel"),
}


def find_launched_kernels():
    """The names in the source's `launch(kernel, ...)` and `kernel[grid](...)` calls."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "stm/kernels/fused").rglob("*.py"))
    functions = set(re.findall(r"^@triton\.jit(?:\([^)]*\))?\ndef (\w+)", source, re.MULTILINE))
    names = {name for name in functions if re.search(rf"launch\(\s*{name},|\b{name}\[", source)}
    assert names == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    return names


def compile_kernels(architecture):
    command = [sys.executable, "-m", "tests.kernels.compile_ahead", str(architecture)]
    overrides = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1", "CUDA_VISIBLE_DEVICES": ""}
    overrides["DISABLE_PTXAS_OPT"] = "1"  # The checks read the PTX, which ptxas then only has to accept.
    process = subprocess.run(command, cwd=ROOT, env=os.environ | overrides, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def check_compilation(architecture):
    pytest.importorskip("triton")
    expected_names, reports = find_launched_kernels(), compile_kernels(architecture)
    assert expected_names >= WGMMA_KERNELS | MMA_KERNELS
    actual_names = {report["name"] for report in reports}
    assert actual_names == expected_names, actual_names ^ expected_names
    for report in reports:
        assert report["architecture"] == architecture, report
        assert report["shared_bytes"] <= MAX_SHARED_BYTES[architecture], report
        assert not report["uses_atomics"], report
        if report["name"] in WGMMA_KERNELS:
            assert ("wgmma" if architecture == 90 else "mma") in report["tensor_core_instructions"], report
        elif report["name"] in MMA_KERNELS:
            assert report["tensor_core_instructions"], report
