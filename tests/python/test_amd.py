"""--device rocm, on the double of the HIP runtime and without it."""

import ctypes.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from gate_files import REQUESTS, check, record, write_checkpoint
from hip_double import MEMORIES, fault_in, kernels_of, use_double
from program import keel, peak_memory

ROCM = ["--device", "rocm"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("amd") / "model")


@pytest.fixture
def _without_rocm():
    if ctypes.util.find_library("amdhip64") or Path("/opt/rocm").exists():
        pytest.skip("ROCm is installed")


@pytest.mark.usefixtures("_without_rocm")
def test_a_missing_runtime_is_named(build, model):
    result = keel(build, "batch", model, "-", *ROCM, status=2)
    assert "no ROCm runtime was found" in result.stderr


@pytest.mark.usefixtures("_without_rocm")
@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("libamdhip64.so.7", (b"libm.so.6", b"libq.so.6"), "libq.so.6: cannot open"),
        ("libamdhip64.so.6", (b"\x7fELF", b"\x7fEEL"), "invalid ELF header"),
    ],
)
def test_a_runtime_that_does_not_load_says_why(
    build, model, monkeypatch, tmp_path, name, damage, cause
):
    use_double(build, monkeypatch)
    library = (build / "tests/hip_double/libamdhip64.so.7").read_bytes()
    (tmp_path / name).write_bytes(library.replace(*damage))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    message = keel(build, "batch", model, "-", *ROCM, status=1).stderr
    assert f"{name} was found but does not load" in message
    assert cause in message


def test_a_missing_gpu_is_named(build, model, monkeypatch):
    use_double(build, monkeypatch, devices="")
    result = keel(build, "batch", model, "-", *ROCM, status=2)
    assert "finds no AMD GPU" in result.stderr


def test_a_failed_launch_fails_the_command(build, model, monkeypatch):
    use_double(build, monkeypatch, fail="hipGraphLaunch:5")  # after the start-up check's four
    result = keel(build, "batch", model, "-", *ROCM, stdin=json.dumps(REQUESTS[0]), status=1)
    assert "hipGraphLaunch" in json.loads(result.stdout)["error"]["message"]


@pytest.mark.slow
def test_start_up_misses_a_fault_only_in_kernels_of_other_models(build, monkeypatch, tmp_path):
    model = write_checkpoint(tmp_path / "model", head_dim=128)

    def is_accepted(kernel):
        use_double(build, monkeypatch, wrong=fault_in(kernel))
        command = [build / "keel", "batch", model, "-", *ROCM]
        result = subprocess.run(command, input="", capture_output=True, text=True)
        return "failed its start-up check" not in result.stderr

    use_double(build, monkeypatch)
    kernels = kernels_of(build)
    unused = {"route"} | {kernel for kernel in kernels if kernel.endswith("_256")}
    assert set(filter(is_accepted, kernels)) == unused


@pytest.mark.parametrize("memory", ["separate", pytest.param("shared", marks=pytest.mark.slow)])
def test_the_gate_passes_on_an_anchor_of_the_reference(build, model, monkeypatch, tmp_path, memory):
    anchor = tmp_path / "anchor.json"
    record(build, model, anchor, "--device", "cpu", "--cpu-isa", "scalar", requests=REQUESTS[:2])
    use_double(build, monkeypatch, memory)
    check(build, model, anchor, "pass", *ROCM)


@pytest.mark.parametrize("memory", MEMORIES)
def test_the_probe_finds_identical_logits(build, model, monkeypatch, memory):
    use_double(build, monkeypatch, memory)
    flags = ["--max-num-batched-tokens", 20, "--repeats", 1, "--json"]
    report = json.loads(keel(build, "probe", model, *ROCM, *flags).stdout)
    assert report["verdict"] == "identical"
    assert report["device"].startswith("rocm (HIP double")


@pytest.mark.parametrize("memory", ["shared", pytest.param("separate", marks=pytest.mark.slow)])
def test_the_head_witness(build, monkeypatch, memory):
    use_double(build, monkeypatch, memory)
    monkeypatch.setenv("KEEL_TEST_DEVICE", "rocm")
    witness = Path(__file__).with_name("test_head_witness.py")
    command = [sys.executable, "-m", "pytest", witness, "-k", "default or expanded"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "4 passed" in result.stdout, result.stdout


@pytest.mark.slow
def test_shared_memory_holds_one_copy_of_the_weights(build, smollm2_gguf, monkeypatch):
    """The double's device memory is the process's own, as an integrated GPU's is the machine's."""
    path = smollm2_gguf("F16")
    use_double(build, monkeypatch, "shared")
    request = json.dumps({"prompt": [5], "max_tokens": 1}) + "\n"
    limits = ["--max-model-len", "16", "--max-num-seqs", "1", "--max-num-batched-tokens", "16"]
    size = path.stat().st_size
    assert size < peak_memory(build, path, request, *ROCM, *limits) < size + 200e6 < 2 * size


@pytest.mark.slow
def test_no_drift_with_recurrent_layers_and_experts(build, monkeypatch):
    """CTest runs a dense model in shared memory."""
    use_double(build, monkeypatch, "separate", seed=2)
    flags = ["--first", "1", "--rounds", "1", "--crowd", "3"]
    subprocess.run([build / "tests/bin/test_no_drift", *ROCM, *flags], check=True)
