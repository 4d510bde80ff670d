"""Tiny random checkpoints, and the files and commands of keel trace, diff and gate. No torch.

KEEL_TEST_DEVICE=cuda runs the commands on a GPU.
"""

import json
import os
import shlex

import numpy as np
import pytest
from program import keel
from safetensors.numpy import load_file, save_file

DEVICE = os.environ.get("KEEL_TEST_DEVICE", "cpu")
ENGINE = ["--device", DEVICE, "--numerics", "portable", "--threads", 1, "--max-model-len", 64]
ENGINE += ["--max-num-seqs", 4]
TOKENS = [5, 9, 3, 27, 11, 30, 2, 17]

# Every case crosses a page of 16 tokens.
REQUESTS = [
    {"prompt": TOKENS[:6], "max_tokens": 12},
    {"prompt": TOKENS[::-1], "max_tokens": 12},
    {"prompt": TOKENS[1:], "max_tokens": 12},
]

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 97,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}


def write_checkpoint(folder, **settings):
    """A Qwen3, or a Qwen3.5 whose layers all have full attention."""
    config = QWEN3 | settings
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    gated = config["model_type"] != "qwen3"
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [2 * queries if gated else queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.q_norm": [head],
        "self_attn.k_norm": [head],
        "self_attn.o_proj": [hidden, queries],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": random.normal(len(shape) == 1, 1.5 * shape[-1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_weights(folder, {name: values.astype(np.float32) for name, values in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_weights(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_weights(folder):
    return load_file(folder / "model.safetensors")


def write_lines(path, objects):
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))
    return path


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def token_lines(anchor):
    """An anchor's cases as another engine would give them."""
    cases = read_json(anchor)["cases"]
    return [{"prompt": case["prompt"], "token_ids": case["token_ids"]} for case in cases]


def write_npy_layout(folder, lines, name="greedy_ids.npy"):
    folder.mkdir(exist_ok=True)
    for index, line in enumerate(lines):
        np.array(line["prompt"], "<i4").tofile(folder / f"p{index}_prompt.i32")
    np.save(folder / name, np.array([line["token_ids"] for line in lines], np.int32))
    return folder / name


def trace(build, model, *flags, tokens=TOKENS):
    ids = ",".join(map(str, tokens))
    return json.loads(
        keel(build, "trace", model, "--token-ids", ids, "--json", *ENGINE, *flags).stdout
    )


def faulty_build(build, model):
    """The folder of a program whose tuned CPU kernels go wrong as KEEL_FAULT says."""
    if DEVICE != "cpu" or trace(build, model)["device_name"] == "scalar":
        pytest.skip("the faults are planted in the tuned CPU kernels")
    return build / "tests" / "faulty"


def diff(build, a, b, *flags, status):
    return json.loads(keel(build, "diff", a, b, "--json", *flags, status=status).stdout)


def record(build, model, anchor, *flags, requests=REQUESTS, status=0):
    prompts = write_lines(anchor.with_suffix(".prompts"), requests)
    return keel(build, "gate", "record", model, prompts, anchor, *ENGINE, *flags, status=status)


def check(build, model, anchor, verdict, *flags):
    """The report of a check that must end in this verdict, with the right exit status."""
    status = 0 if verdict in ("pass", "near-tie") else 1
    result = keel(build, "gate", "check", model, anchor, "--json", *ENGINE, *flags, status=status)
    report = json.loads(result.stdout)
    assert report["verdict"] == verdict, report["evidence"]
    return report


def suggested_oracle(build, model, folder):
    """The words of the command that the gate suggests for a wrong token."""
    path = write_lines(folder / "tokens.jsonl", [{"prompt": [1, 2], "token_ids": [3, 3]}])
    report = check(build, model, path, "inconclusive", "--near-tie", 0)
    return shlex.split(report["next"].splitlines()[-1])


def paired(build, baseline, candidate, status):
    """The result of each case of two receipts, by its name."""
    cases = diff(build, baseline, candidate, status=status)["cases"]
    return {case["name"]: case["result"] for case in cases}


def first_differences(report):
    return [case["first_difference"] for case in report["cases"]]
