"""Puts the double of the HIP runtime in front of the programs that a test starts."""

import re
import subprocess

import pytest

MEMORIES = {"separate": "gfx1151", "shared": "gfx1151/shared"}

# These only move or widen values, so the direction of rounding does not show in them.
EXACT_KERNELS = {"pack", "embed", "embed_quantized", "gather", "split_gate"}


def kernels_of(build):
    """The names of all the kernels in the build's code objects."""
    objects = (build / "src/backends/gpu/hip/gfx1151").rglob("*.hsaco")
    symbols = subprocess.check_output(["llvm-nm-19", *objects], text=True)
    return sorted(re.findall(r"(\w+)\.kd", symbols))


def fault_in(kernel):
    """The slightest HIP_DOUBLE_WRONG that changes what the kernel writes."""
    return f"{kernel}:idle" if kernel in EXACT_KERNELS else kernel


def use_double(build, monkeypatch, memory="separate", **settings):
    """`settings` are the HIP_DOUBLE_ variables, such as seed=2."""
    folder = build / "tests/hip_double"
    if not folder.exists():
        pytest.skip("the double needs x86-64 and the kernels for gfx1151")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    for name, value in {"devices": MEMORIES[memory], **settings}.items():
        monkeypatch.setenv(f"HIP_DOUBLE_{name.upper()}", str(value))
