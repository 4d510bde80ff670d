"""examples/ray_data.py, which runs libkeel on a Ray cluster, against `keel batch`."""

import json
import socket
import sys
import tempfile

import numpy as np
import pytest
from outside import ROOT, run
from program import batch

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(build, tmp_path, monkeypatch):
    """The address of two nodes, which keep to loopback."""
    # With usage statistics off, Ray still reports that they are off, and still asks the clouds'
    # metadata services where it runs unless this file exists.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.socket() as nobody, tempfile.TemporaryDirectory() as short_path:
        nobody.bind(("127.0.0.1", 0))
        variables = {
            "HOME": tmp_path,
            "PYTHONPATH": build / "python",
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{nobody.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # on Linux too, this means loopback only
            "RAY_DATA_DEFAULT_WAIT_FOR_MIN_ACTORS_S": 600,  # or the first might do all the work
            "RAY_enable_worker_prestart": 0,
            "RAY_prestart_worker_first_driver": 0,
            "RAY_TMPDIR": short_path,  # for Unix sockets
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            # A worker takes two CPUs, so each node gets one. The odd CPU reads and writes.
            for cpus in [3, 2]:
                nodes.add_node(num_cpus=cpus, num_gpus=0, include_dashboard=False)
            yield nodes.address
        finally:
            nodes.shutdown()


def test_two_workers_give_what_keel_batch_does(build, attentive, cluster, tmp_path):
    import pyarrow.parquet

    rows = [{"prompt": "hello " * (seed % 7) + "abc"[seed % 3], "seed": seed} for seed in range(96)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--max-tokens", "24", "--temperature", "5"]
    command = [
        ROOT / "examples/ray_data.py",
        attentive,
        tmp_path / "prompts.jsonl",
        tmp_path / "out",
    ]
    run(sys.executable, *command, *flags, "--batch-size=8", "--threads=2", RAY_ADDRESS=cluster)

    results = pyarrow.parquet.read_table(tmp_path / "out").sort_by("seed").to_pylist()
    assert len({result["node"] for result in results}) == 2
    details = {"return_token_ids": True, "logprobs": 0}
    answers = batch(build, attentive, [row | details for row in rows], *flags)
    for result, answer in zip(results, answers, strict=True):
        (choice,) = answer["choices"]
        assert result["system_fingerprint"] == answer["system_fingerprint"]
        for name in ["text", "finish_reason", "token_ids"]:
            assert result[name] == choice[name]
        assert result["logprobs"] == np.float32(choice["logprobs"]["token_logprobs"]).tolist()
