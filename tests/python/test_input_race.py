"""A host that rewrites a step's inputs too soon corrupts a batch, and waiting cures that.

Each case builds keel from a changed copy of the queue, and probes it on the double of the HIP
runtime. With 20 rows to a step, the batch of 6, 5, 6 and 7 tokens becomes two steps.
"""

import json
import re
import sys
from pathlib import Path

import pytest
from gate_files import write_checkpoint
from hip_double import MEMORIES, use_double
from program import keel

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "scripts"))
from mutants import Build, Mutant, build_mutant  # noqa: E402

QUEUE = "src/backends/gpu/queue.c"
NEXT_SLOT = "    queue->next_slot = (queue->next_slot + 1) % KL_GPU_SLOTS;\n"
WAIT_AND_WRITE = (
    r"(    reclaim\(queue, slot\);\n)(    const size_t bytes = kl_gpu_pack_inputs.*?;\n)"
)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("memory", MEMORIES)]


def with_one_slot(build, scratch, waits_first):
    source = (ROOT / QUEUE).read_text()
    assert source.count(NEXT_SLOT) == 1
    order = r"\1\2" if waits_first else r"\2\1"
    changed, count = re.subn(WAIT_AND_WRITE, order, source.replace(NEXT_SLOT, ""), flags=re.DOTALL)
    assert count == 1
    mutant = Mutant("one slot", QUEUE, source, changed, Path(__file__).name)
    return build_mutant(mutant, Build(build, set(mutant.targets)), scratch)


@pytest.fixture(scope="module")
def racing(build, tmp_path_factory):
    return with_one_slot(build, tmp_path_factory.mktemp("racing"), waits_first=False)


@pytest.fixture(scope="module")
def waiting(build, tmp_path_factory):
    return with_one_slot(build, tmp_path_factory.mktemp("waiting"), waits_first=True)


def probe(build, monkeypatch, folder, memory, status):
    """The probe's report, and the lines of the double's record of writes and reads."""
    use_double(build, monkeypatch, memory, record=folder / "record.txt")
    flags = ["--device", "rocm", "--max-num-batched-tokens", 20, "--repeats", 1, "--json"]
    result = keel(build, "probe", write_checkpoint(folder / "model"), *flags, status=status)
    return json.loads(result.stdout), (folder / "record.txt").read_text().splitlines()


def test_writing_before_the_wait_corrupts_only_the_combined_batch(
    racing, monkeypatch, tmp_path, memory
):
    report, record = probe(racing, monkeypatch, tmp_path, memory, status=1)
    assert report["verdict"] == "corruption"
    assert {way["way"]: way["result"] for way in report["ways"]} == {
        "alone": "identical",
        "combined": "corruption",
        "microbatched": "identical",
    }
    assert "an input buffer that is reused too early" in report["implication"]

    # The first step's inputs were read after the second step's had been written over them.
    lost = [line for line in record if line.endswith("OVERWRITTEN")]
    (buffer,) = {line.partition(":")[0] for line in lost}
    assert all("queued after write 1, run after write 2" in line for line in lost)
    assert f"read by {'embed' if memory == 'shared' else 'an upload'}," in lost[0]
    assert record.index(f"{buffer}: write 2 by the host") < record.index(lost[0])


def test_the_wait_alone_cures_it(waiting, monkeypatch, tmp_path, memory):
    report, record = probe(waiting, monkeypatch, tmp_path, memory, status=0)
    assert report["verdict"] == "identical"
    assert any("queued after write 2, run after write 2" in line for line in record)
    assert not any("OVERWRITTEN" in line for line in record)
