"""What receipts say, keel gate verify, keel diff on two benchmarks' receipts, and --lock."""

import fcntl
import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from mock_completions import mock_completions
from program import TIMEOUT, keel
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parents[2]
LOAD = ["--input-len=8", "--output-len=4"]


def sha256(*paths):
    """Of a file, or of several as docs/receipts.md defines it."""
    hashes = sorted(hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths)
    lines = "".join(f"{each}\n" for each in hashes)
    return hashlib.sha256(lines.encode()).hexdigest() if len(paths) > 1 else hashes[0]


def bench(build, path, *arguments):
    result = keel(build, "bench", *arguments, *LOAD, "--json", "--receipt", path)
    return json.loads(path.read_text()), json.loads(result.stdout)["results"]


def diff(build, baseline, candidate, status=0):
    return json.loads(keel(build, "diff", baseline, candidate, "--json", status=status).stdout)


def test_a_receipt_says_what_ran_on_what(build, scripted, tmp_path):
    receipt, results = bench(build, tmp_path / "a.json", scripted, "--device=cpu", "--threads=1")
    assert (receipt["format"], receipt["version"]) == ("keel-receipt", 1)
    assert (receipt["command"], receipt["arguments"][:2]) == (
        "bench",
        [str(scripted), "--device=cpu"],
    )
    assert (receipt["outcome"]["completed"], receipt["outcome"]["exit_status"]) == (True, 0)
    assert (receipt["devices"][0]["numerics"], receipt["labels"]) == ("portable", [])
    assert any("matmul" in kernel and count >= 2 for kernel, count in receipt["kernels"].items())
    speed = "decode_tokens_per_second"
    assert receipt["cases"][0]["speeds"][speed] == results[0][speed]
    assert receipt["model"] == {
        "weights": sha256(scripted / "model.safetensors"),
        "config": sha256(scripted / "config.json", scripted / "generation_config.json"),
        "tokenizer": sha256(*scripted.glob("tokenizer*")),
    }
    assert receipt["files"][0]["path"] == str((build / "keel").resolve())
    assert any("libjansson" in file["path"] for file in receipt["files"])
    assert all(file["sha256"] == sha256(file["path"]) for file in receipt["files"])
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_the_source_is_read_from_git(tmp_path):
    def source():
        script = ROOT / "src/verify/source.cmake"
        subprocess.run(["cmake", f"-DROOT={tmp_path}", "-P", script], cwd=tmp_path, check=True)
        return (tmp_path / "source.c").read_text(), (tmp_path / "source.c").stat().st_mtime_ns

    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    assert 'commit[] = "";\nconst bool source_is_clean = false' in source()[0]
    if not shutil.which("git"):
        pytest.skip("there is no git")
    (tmp_path / "file").write_text("a")
    git("init", "--quiet")
    git("add", "file")
    git("commit", "--quiet", "--no-gpg-sign", "--message=a")
    commit, written = git("rev-parse", "HEAD").strip(), source()
    assert f'"{commit}";\nconst bool source_is_clean = true' in written[0]
    assert source() == written
    (tmp_path / "file").write_text("b")
    assert f'"{commit}";\nconst bool source_is_clean = false' in source()[0]


def test_only_the_shards_in_the_index_are_the_weights(build, scripted, tmp_path):
    model = shutil.copytree(scripted, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    shards = {name: f"{len(name) % 2}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    receipt, _ = bench(build, tmp_path / "a.json", model)
    assert receipt["model"]["weights"] == sha256(model / "0.safetensors", model / "1.safetensors")


def test_verify_names_each_file_that_has_changed(build, scripted, tmp_path):
    model, made = shutil.copytree(scripted, tmp_path / "model"), tmp_path / "made"
    made.mkdir()
    keel(build, "probe", model, "--receipt", made / "a.json")
    moved = made.rename(tmp_path / "moved")
    assert keel(build, "gate", "verify", moved / "a.json").stdout.startswith("verified")

    weights, logits = model / "model.safetensors", moved / "a.probe.json.f32"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    logits.write_bytes(logits.read_bytes()[:-4])
    (model / "tokenizer.json").unlink()
    found = json.loads(keel(build, "gate", "verify", moved / "a.json", "--json", status=1).stdout)
    states = {
        file["role"]: file["state"] for file in found["files"] if file["state"] != "unchanged"
    }
    assert states == {"weights": "changed", "tokenizer": "missing", "evidence": "cut short"}

    text = (moved / "a.json").read_text()
    for damaged, cause in [(text[:900], "cut short"), (text.replace('"sha256"', '"x"'), "damaged")]:
        (moved / "a.json").write_text(damaged)
        assert cause in keel(build, "gate", "verify", moved / "a.json", status=2).stderr


def test_a_diagnostic_run_is_refused_as_a_denominator(build, scripted, tmp_path):
    fast, slow, speed = tmp_path / "fast.json", tmp_path / "slow.json", "prefill_tokens_per_second"
    _, [baseline] = bench(build, fast, scripted)
    receipt, [candidate] = bench(build, slow, scripted, "--enforce-eager")
    assert (receipt["labels"], receipt["diagnostic"]) == (["diagnostic"], ["graphs are off"])
    ratios = diff(build, fast, slow)["cases"][0]["speed_ratios"]
    assert ratios[speed] == pytest.approx(candidate[speed] / baseline[speed])
    refused = diff(build, slow, fast, status=1)
    assert refused["ratios_refused"] == ["graphs are off"]
    assert refused["cases"][0]["speed_ratios"] == {}


def test_a_comparator_is_labelled_by_its_pin(build, tmp_path, monkeypatch):
    folder, stock, other = tmp_path / "bin", tmp_path / "stock.json", tmp_path / "other.json"
    folder.mkdir()
    for name in ["liba.so.1", "libb.so", "README"]:
        (folder / name).write_text(name)
    (folder / "liba.so").symlink_to("liba.so.1")
    pin = sha256(folder / "liba.so.1", folder / "libb.so")
    with mock_completions() as mock:
        server = ["--url", mock.url, "--num-prompts=1", "--comparator", folder]
        receipt, _ = bench(build, stock, *server, "--pin", pin.upper())
        assert (receipt["comparator"], receipt["labels"]) == ({"sha256": pin, "pinned": pin}, [])
        (folder / "libb.so").write_text("patched")
        assert bench(build, other, *server)[0]["labels"] == ["unpinned"]
        monkeypatch.setenv("GGML_CUDA_DISABLE_GRAPHS", "1")
        receipt, _ = bench(build, other, *server, "--pin", stock, "--diagnostic=no fusion")
        mistyped = [*server, "--pin=abc", "--receipt", tmp_path / "mistyped.json"]
        assert "takes a SHA-256" in keel(build, "bench", *mistyped, status=2).stderr
        unhashed = ["--url", mock.url, "--pin", pin, "--receipt", other]
        assert "needs files to hash" in keel(build, "bench", *unhashed, status=2).stderr
    assert receipt["labels"] == ["patched", "diagnostic"]
    assert receipt["diagnostic"] == ["GGML_CUDA_DISABLE_GRAPHS is set", "no fusion"]
    text = keel(build, "diff", stock, other).stdout
    assert "measured [patched] [diagnostic]\nThe runs differ in: comparator" in text


def test_a_receipt_may_pin_the_run_that_replaces_it(build, tmp_path):
    path, program = tmp_path / "a.json", tmp_path / "server"
    with mock_completions() as mock:
        server = ["--url", mock.url, "--num-prompts=1", "--comparator", program]
        program.write_text("stock")
        bench(build, path, *server)
        program.write_text("patched")
        mistyped = ["--comparator", tmp_path / "typo", "--pin", path, "--receipt", path]
        keel(build, "bench", "--url", mock.url, *LOAD, *mistyped, status=2)
        assert bench(build, path, *server, "--pin", path)[0]["labels"] == ["patched"]


def test_keel_may_be_its_own_comparator(build, tmp_path):
    with mock_completions() as mock:
        server = ["--url", mock.url, "--num-prompts=1", "--comparator", build / "keel"]
        assert bench(build, tmp_path / "a.json", *server)[0]["labels"] == ["unpinned"]


def test_a_comparator_folder_with_nothing_to_hash_is_refused(build, tmp_path):
    (tmp_path / "package/bin").mkdir(parents=True)
    (tmp_path / "package/bin/libserver.so").write_text("patched")
    flags = ["--comparator", tmp_path / "package", "--pin", "a" * 64, "--receipt", tmp_path / "a"]
    with mock_completions() as mock:
        result = keel(build, "bench", "--url", mock.url, *LOAD, *flags, status=2)
    assert "no program or library at its top level" in result.stderr


def test_a_case_that_is_left_out_fails_a_pair(build, scripted, tmp_path):
    both, one = tmp_path / "both.json", tmp_path / "one.json"
    bench(build, both, scripted, "--concurrency=1,2")
    bench(build, one, scripted, "--concurrency=2")
    assert [case["result"] for case in diff(build, both, one, 1)["cases"]] == [
        "baseline only",
        "pass",
    ]
    assert [case["result"] for case in diff(build, one, both)["cases"]] == [
        "pass",
        "candidate only",
    ]


@pytest.mark.parametrize("command", [["probe"], ["bench", *LOAD]])
def test_a_run_waits_for_the_lock(build, scripted, tmp_path, command):
    flags = ["--lock", tmp_path / "lock", "--receipt", tmp_path / "a.json"]
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen([build / "keel", *command, scripted, *flags], text=True, **pipes)
        assert "waiting for the run that holds" in process.stderr.readline()
        assert (process.poll(), (tmp_path / "a.json").exists()) == (None, False)
    process.communicate(timeout=TIMEOUT)
    assert (process.returncode, (tmp_path / "a.json").exists()) == (0, True)


def completed(folder):
    """Whether the receipt a.json, and its record, each tell of a completed run."""
    receipt, record = (json.loads((folder / f"a{end}.json").read_text()) for end in ["", ".probe"])
    return receipt["outcome"]["completed"], record["completed"]


def killed_while_waiting(build, model, folder):
    """Holds the lock while a probe that would write a.json waits for it, and then kills that."""
    flags = ["--lock", folder / "lock", "--receipt", folder / "a.json"]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [build / "keel", "probe", model, *flags]
        with subprocess.Popen(command, text=True, stderr=subprocess.PIPE) as process:
            waited = "waiting for the run that holds" in process.stderr.readline()
            process.kill()
    assert waited


def test_a_run_that_never_gets_the_lock_leaves_no_earlier_success(build, scripted, tmp_path):
    probe = ["probe", scripted, "--receipt", tmp_path / "a.json"]
    keel(build, *probe)
    assert "cannot lock" in keel(build, *probe, "--lock", tmp_path / "no/lock", status=2).stderr
    assert completed(tmp_path) == (False, False)
    keel(build, *probe)
    killed_while_waiting(build, scripted, tmp_path)
    assert completed(tmp_path) == (False, False)


@pytest.mark.parametrize("flag", ["--pin", "--comparator"])
def test_a_missing_file_leaves_no_earlier_success(build, scripted, tmp_path, flag):
    probe = ["probe", scripted, "--receipt", tmp_path / "a.json"]
    keel(build, *probe)
    keel(build, *probe, "--llama-cpp=unused.so", flag, tmp_path / "missing", status=2)
    assert completed(tmp_path) == (False, False)


def test_a_waiting_run_leaves_the_holders_files_alone(build, scripted, tmp_path):
    """The holder has saved its record, and has yet to finish its receipt."""
    path = tmp_path / "a.json"
    keel(build, "probe", scripted, "--receipt", path)
    unfinished = {"outcome": {"completed": False, "verdict": None}}
    path.write_text(json.dumps(json.loads(path.read_text()) | unfinished))
    before = sha256(path, tmp_path / "a.probe.json")
    killed_while_waiting(build, scripted, tmp_path)
    assert sha256(path, tmp_path / "a.probe.json") == before
