"""Puts the double of the HIP runtime in front of the programs that a test starts."""

import pytest

MEMORIES = {"separate": "gfx1151", "shared": "gfx1151/shared"}


def use_double(build, monkeypatch, memory="separate", **settings):
    """`settings` are the HIP_DOUBLE_ variables, such as seed=2."""
    folder = build / "tests/hip_double"
    if not folder.exists():
        pytest.skip("the double needs x86-64 and the kernels for gfx1151")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    for name, value in {"devices": MEMORIES[memory], **settings}.items():
        monkeypatch.setenv(f"HIP_DOUBLE_{name.upper()}", str(value))
