"""An anchor and a trace that a real H100 made of gate_files' checkpoint. They hold the CPU's replay
of `hopper` to the hardware, so they must never be made again on a CPU."""

from pathlib import Path

import pytest
from gate_files import check, diff, read_json, trace, write_checkpoint, write_json

ANCHOR = Path(__file__).parents[1] / "anchors" / "tiny-hopper-h100.json"
TRACE = ANCHOR.with_name("tiny-hopper-h100-trace.json")
REPLAY = ["--device", "cpu", "--numerics", "hopper"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("h100") / "model")


@pytest.mark.parametrize("isa", ["scalar", "auto"])
def test_a_cpu_passes_the_anchor(build, model, isa):
    assert "H100" in read_json(ANCHOR)["device_name"]
    check(build, model, ANCHOR, "pass", *REPLAY, "--cpu-isa", isa)


def test_a_cpu_gives_the_trace(build, model, tmp_path):
    assert "H100" in read_json(TRACE)["device_name"]
    diff(build, TRACE, write_json(tmp_path / "hopper.json", trace(build, model, *REPLAY)), status=0)
    other = write_checkpoint(tmp_path / "other", rms_norm_eps=1e-2)
    diff(build, TRACE, write_json(tmp_path / "other.json", trace(build, other, *REPLAY)), status=1)
