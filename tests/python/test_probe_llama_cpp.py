"""keel probe on conda-forge's llama.cpp: through the adapter, with a fault planted, and served."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from program import keel
from serving import wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def probe(build, llama_cpp, smollm2_gguf, tmp_path_factory):
    """Probes llama.cpp, and gives the record."""
    adapter = tmp_path_factory.mktemp("adapter") / "llama-adapter.so"
    make = ["make", "-C", ROOT, "llama-adapter", f"LLAMA={llama_cpp.folder.parent}"]
    subprocess.run([*make, f"ADAPTER={adapter}"], check=True)
    usual = [smollm2_gguf("Q8_0"), "--llama-cpp", adapter, "--threads=1", "--n-gpu-layers=0"]

    def run(*flags, status=0):
        result = keel(build, "probe", *usual, "--repeats=1", "--json", *flags, status=status)
        return json.loads(result.stdout)

    return run


def build_fault(prefix, library):
    source = ROOT / "tests/c/probe/llama_early_reuse.c"
    compile = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{prefix}/include", source]
    link = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib,--no-as-needed", "-lllama"]
    subprocess.run([*compile, "-o", library, *link], check=True)
    return library


def test_the_manuals_example(build, llama_cpp, probe, tmp_path, monkeypatch):
    stock, patched = tmp_path / "stock.json", tmp_path / "patched.json"
    fault = build_fault(llama_cpp.folder.parent, tmp_path / "libllama-fault.so")
    with monkeypatch.context() as planted:
        planted.setenv("LD_PRELOAD", str(fault))
        record = probe("--receipt", stock, status=1)
    assert [way["result"] == "corruption" for way in record["ways"]] == [False, True, False]
    assert "suspect an input buffer that is reused too early" in record["implication"]

    assert probe("--receipt", patched, "--pin", stock)["verdict"] != "corruption"
    pair = json.loads(keel(build, "diff", stock, patched, "--json").stdout)
    assert pair["candidate"]["labels"] == ["patched"]
    assert [case["result"] for case in pair["cases"]] == [*["pass"] * 4, "fixed", *["pass"] * 7]


def test_llama_cpp_splits_as_the_probe_does_and_agrees_with_keel(
    build, probe, smollm2_gguf, tmp_path
):
    shape = ["--lengths=5,1,4,1,3", "--ubatch-size=10"]
    record = probe(*shape, "--enforce-eager", "--receipt", tmp_path / "a.json")
    receipt = json.loads((tmp_path / "a.json").read_text())
    layers = 30
    assert receipt["kernels"]["SWIGLU"] == layers * len(record["microbatches"]) == layers * 4
    assert (record["graphs"], receipt["labels"]) == (False, ["unpinned", "diagnostic"])

    keel(
        build, "probe", smollm2_gguf("Q8_0"), *shape, "--repeats=1", "--output", tmp_path / "b.json"
    )
    records = [tmp_path / "a.probe.json", tmp_path / "b.json"]
    found = json.loads(keel(build, "diff", *records, "--json", status=1).stdout)
    assert (found["result"], found["paired"]) == ("drift", 15)


def test_llama_server(build, llama_cpp, smollm2_gguf, tmp_path):
    command = [llama_cpp.folder / "llama-server", "--model", smollm2_gguf("Q8_0"), "--threads", "1"]
    flags = ["--host", "127.0.0.1", "--port", "0", "--parallel", "2", "--ctx-size", "512"]
    prompts = ["--prompt=The capital of France is", "--prompt=One, two, three,", "--max-tokens=2"]
    log = tmp_path / "log"

    def announced():
        assert server.poll() is None, log.read_text(errors="replace")
        return re.search(r"listening on (http://\S+)\s", log.read_text(errors="replace"))

    with log.open("w") as output:
        server = subprocess.Popen([*command, *flags], stdout=output, stderr=output)
    try:
        url = wait_until(announced)[1]
        result = keel(build, "probe", "--url", url, *prompts, "--repeats=1", "--json")
    finally:
        server.kill()
        server.wait()
    record = json.loads(result.stdout)
    assert record["verdict"] in ["identical", "drift"]
    assert [sample["token"] for sample in record["samples"][:2]] == [" Paris", " four"]
    hits = {sample["way"] for sample in record["samples"] if sample["cached_tokens"]}
    assert hits == {"cached"}
