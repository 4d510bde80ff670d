"""keel doctor."""

import json
import re
import subprocess

import pytest
from hip_double import fault_in, kernels_of, use_double
from program import keel

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")


def test_with_no_gpu_it_checks_the_cpu_and_writes_a_receipt(build, tmp_path):
    text = keel(build, "doctor").stdout
    assert re.findall(r"^  (cpu|cuda|rocm) {2,}\S", text, re.MULTILINE) == ["cpu", "cuda", "rocm"]
    assert re.findall(r"^  cpu portable (\w+) +ok ", text, re.MULTILINE) == [*FAMILIES, "probe"]
    receipt = json.loads((tmp_path / "keel-doctor.json").read_text())
    assert (receipt["command"], receipt["outcome"]["verdict"]) == ("doctor", "pass")
    keel(build, "gate", "verify", "keel-doctor.json")


def test_every_family_has_a_built_in_model(build, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "none"}')
    (tmp_path / "model.safetensors").touch()
    refusal = keel(build, "inspect", tmp_path, status=2).stderr
    assert f"types {', '.join(FAMILIES[:-1])} and {FAMILIES[-1]}," in refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "rocm"], "no (ROCm runtime|AMD GPU)"),
        (["--device", "tpu"], "not 'tpu'"),
        (["--cpu-isa", "mmx"], "not 'mmx'"),
        (["--receipt", "missing/receipt.json"], "missing/receipt.json"),
    ],
)
def test_bad_usage(build, flags, cause):
    assert re.search(cause, keel(build, "doctor", *flags, status=2).stderr)


def test_a_folder_that_cannot_be_written_points_to_the_flag(build, monkeypatch):
    monkeypatch.chdir("/proc")  # not even by root
    assert "--receipt FILE" in keel(build, "doctor", status=2).stderr
    for flag in ["--receipt", "--lock"]:
        assert "--receipt FILE" not in keel(build, "doctor", flag, "file", status=2).stderr


def test_the_receipt_says_why_a_gpu_is_missing(build, tmp_path):
    message = keel(build, "doctor", "--device", "rocm", status=2).stderr
    receipt = json.loads((tmp_path / "keel-doctor.json").read_text())
    devices = {each["device"]: each["name"] for each in receipt["devices"]}
    assert message == f"keel: {devices['rocm']}\n"


def test_a_gpu_that_cannot_be_used_is_a_failure(build, monkeypatch):
    use_double(build, monkeypatch, devices="gfx1030")
    result = keel(build, "doctor", "--device", "rocm", "--json", status=1)
    (check,) = json.loads(result.stdout)["checks"]
    assert "no kernels for the HIP double 0 (gfx1030)" in check["failure"]


@pytest.mark.slow
def test_it_checks_every_kernel_of_the_code_objects(build, monkeypatch):
    use_double(build, monkeypatch, "shared")
    report = json.loads(keel(build, "doctor", "--device", "rocm", "--json").stdout)
    assert report["devices"][-1]["shares_memory"]
    launches = {kernel for check in report["checks"] for kernel in check["kernels"]}
    checked = {name for launch in launches for name in launch.partition("/")[2].split("+")}
    # These run no op of their own, but the ops and samples that are compared depend on them.
    helpers = {"pack", "stage", "gather", "sample"}
    assert checked | helpers == set(kernels_of(build))


@pytest.mark.slow
def test_a_fault_in_any_kernel_fails_it(build, monkeypatch):
    def passes(kernel):
        use_double(build, monkeypatch, wrong=fault_in(kernel))
        result = subprocess.run([build / "keel", "doctor", "--device", "rocm"], capture_output=True)
        return result.returncode != 1 or b"FAILED" not in result.stdout

    use_double(build, monkeypatch)
    assert list(filter(passes, kernels_of(build))) == []


@pytest.mark.slow
def test_a_faulty_kernel_is_named_in_the_receipt(build, monkeypatch, tmp_path):
    use_double(build, monkeypatch, wrong="portable_small")
    text = keel(build, "doctor", "--device", "rocm", "--receipt", "bad.json", status=1).stdout
    assert re.search(r"rocm portable llama +FAILED .* the op layers\.0\.attn\.q ", text)
    assert "Please attach bad.json" in text
    receipt = json.loads((tmp_path / "bad.json").read_text())
    assert receipt["outcome"]["verdict"] == "fail"
    assert "layers.0.attn.q" in json.dumps(receipt["cases"])
