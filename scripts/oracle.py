"""Runs a model with transformers in float32, as the oracle of `keel gate` and `keel diff`.

    python scripts/oracle.py score MODEL ANCHOR oracle.json
    python scripts/oracle.py trace MODEL "Once upon a time" -o oracle.npz

It needs torch and transformers, for a GGUF file also gguf and accelerate, and nothing of Keel's.
docs/gate.md describes it.
"""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

PRODUCER = f"transformers {transformers.__version__} in float32"
TOP_LOGPROBS = 20
ANCHOR_VERSION = 1

# The files behind each of a model's hashes, as in docs/receipts.md.
CONFIG_FILES = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]

# What transformers does not read of a GGUF file's metadata: in a config, and in its rotary part.
GGUF_SETTINGS = {
    "head_dim": "attention.key_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
}
GGUF_ROTARY = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}

# Keel's ops whose result is the output of a layer's module, and those whose result is its input.
OUTPUT_OF = {
    "attn.q": "self_attn.q_proj",
    "attn.k": "self_attn.k_proj",
    "attn.v": "self_attn.v_proj",
    "attn.q_norm": "self_attn.q_norm",
    "attn.k_norm": "self_attn.k_norm",
    "delta.qkv": "linear_attn.in_proj_qkv",
    "delta.z": "linear_attn.in_proj_z",
    "delta.a": "linear_attn.in_proj_a",
    "delta.b": "linear_attn.in_proj_b",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "moe.router": "mlp.gate",
    "moe.shared.logit": "mlp.shared_expert_gate",
    "moe.shared.gate": "mlp.shared_expert.gate_proj",
    "moe.shared.up": "mlp.shared_expert.up_proj",
    "moe.shared.down": "mlp.shared_expert.down_proj",
}
INPUT_OF = {
    "delta.rule": "linear_attn.norm",
    "delta.gate": "linear_attn.out_proj",
    "mlp.swiglu": "mlp.down_proj",
    "moe.shared.swiglu": "mlp.shared_expert.down_proj",
}

Case = tuple[list[int], list[int]]  # a prompt, and the tokens that followed it


def find_model(name: str) -> Path:
    if Path(name).exists():
        return Path(name)
    repository, _, revision = name.partition("@")
    patterns = ["*.safetensors", "*.json", "*.jinja"]
    return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))


def source_of(path: Path) -> dict[str, Any]:
    """The arguments of from_pretrained."""
    if path.is_dir():
        return {"pretrained_model_name_or_path": path}
    return {"pretrained_model_name_or_path": path.parent, "gguf_file": path.name}


def complete_config(config: Any, file: Any) -> None:
    """Without these settings the oracle would run another model than the GGUF file's."""
    architecture = file.fields["general.architecture"].contents()

    def read(table: dict[str, str]) -> dict[str, Any]:
        fields = {name: file.get_field(f"{architecture}.{key}") for name, key in table.items()}
        return {name: field.contents() for name, field in fields.items() if field}

    tensors = {tensor.name for tensor in file.tensors}
    config.update(read(GGUF_SETTINGS))
    config.attention_bias = any(name.endswith(".attn_q.bias") for name in tensors)
    config.mlp_bias = any(name.endswith(".ffn_up.bias") for name in tensors)
    scaling = {"rope_type": "linear", "factor": 0} | read(GGUF_ROTARY)
    if scaling["rope_type"] != "none" and scaling["factor"]:
        config.rope_parameters |= scaling


def load_weights(path: Path, config: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        **source_of(path),
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"]:  # which it has filled at random
        raise ValueError(f"{path} lacks {min(report['missing_keys'])}")
    model.generation_config = transformers.GenerationConfig()  # greedy, with no end token
    return model.requires_grad_(False)


def load_model(path: Path) -> Any:
    if path.is_dir():
        return load_weights(path, None)
    import gguf

    file = gguf.GGUFReader(path)
    if (parts := file.get_field("split.count")) and parts.contents() > 1:
        raise ValueError(f"{path} is split; merge it with llama-gguf-split, for Keel too")
    config = transformers.AutoConfig.from_pretrained(**source_of(path))
    complete_config(config, file)
    model = load_weights(path, config)
    for tensor in file.tensors:
        if tensor.name == "rope_freqs.weight":  # Llama 3's scaling
            model.model.rotary_emb.inv_freq /= torch.tensor(tensor.data)
    return model


def hash_files(paths: list[Path]) -> str | None:
    hashes = []
    for path in filter(Path.exists, paths):
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(hashes) < 2:
        return hashes[0] if hashes else None
    return hashlib.sha256("".join(f"{each}\n" for each in sorted(hashes)).encode()).hexdigest()


def model_hashes(path: Path) -> dict[str, str | None]:
    if not path.is_dir():
        return dict.fromkeys(["weights", "config", "tokenizer"], hash_files([path]))
    index = path / "model.safetensors.index.json"
    shards = {"model.safetensors"}
    if index.exists():
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return {
        "weights": hash_files([path / name for name in shards]),
        "config": hash_files([path / name for name in CONFIG_FILES]),
        "tokenizer": hash_files([path / name for name in TOKENIZER_FILES]),
    }


def read_npy_cases(path: Path) -> list[Case]:
    cases = []
    for index, row in enumerate(np.load(path)):
        prompt = np.fromfile(path.with_name(f"p{index}_prompt.i32"), "<i4").tolist()
        runs = np.unique(row.reshape(len(row), -1).T, axis=0)
        cases += [(prompt, run[run >= 0].tolist()) for run in runs]
    return cases


def read_cases(path: Path) -> list[Case]:
    if path.is_dir():
        path /= "greedy_ids.npy" if (path / "greedy_ids.npy").exists() else "our_ids.npy"
    if path.suffix == ".npy":
        return read_npy_cases(path)
    text = path.read_text(encoding="utf-8-sig")
    if '"keel-anchor"' in text:
        anchor = json.loads(text)
        if anchor["version"] > ANCHOR_VERSION:
            raise ValueError(f"{path} is from a later release of Keel; use that one's oracle.py")
        cases = anchor["cases"]
    else:
        cases = [json.loads(line) for line in text.split("\n") if line.strip()]
    return [(case["prompt"], case["token_ids"]) for case in cases]


def score_case(model: Any, prompt: list[int], tokens: list[int]) -> dict[str, Any]:
    """The logprobs at each position, given the case's own tokens before it."""
    logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    if not logits.isfinite().all():
        raise ValueError("transformers gives logits that are not finite")
    logprobs = logits.log_softmax(-1)
    top = logprobs.topk(min(TOP_LOGPROBS, logprobs.shape[-1]))
    return {
        "prompt": prompt,
        "token_ids": tokens,
        "logprobs": logprobs[range(len(tokens)), tokens].tolist(),
        "top_logprobs": [
            list(zip(ids, values, strict=True))
            for ids, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ],
    }


def score(path: Path, anchor: Path, output: Path) -> None:
    """Scores the anchor's tokens and, where those are not its greedy ones, its own too."""
    cases = read_cases(anchor)
    model = load_model(path)
    scored = [score_case(model, prompt, tokens) for prompt, tokens in cases]
    for (prompt, tokens), case in zip(cases, list(scored), strict=True):
        if tokens != [top[0][0] for top in case["top_logprobs"]]:
            greedy = model.generate(torch.tensor([prompt]), max_new_tokens=len(tokens))
            scored.append(score_case(model, prompt, greedy[0, len(prompt) :].tolist()))
    document = {"format": "keel-oracle", "version": 1, "producer": PRODUCER}
    output.write_text(json.dumps(document | {"model": model_hashes(path), "cases": scored}) + "\n")


class Tracer:
    """Keeps the results of a forward pass under the names of Keel's ops, in their order."""

    def __init__(self, model: Any, rows: int) -> None:
        self.rows = rows
        self.values: dict[str, Any] = {}
        self.scope = ""
        self.watch("embed", model.get_input_embeddings())
        for index, layer in enumerate(model.model.layers):
            self.watch_layer(f"layers.{index}.", layer, model.config.model_type)
        self.watch("lm_head", model.get_output_embeddings())

    def keep(self, name: str, result: Any) -> None:
        tensor = result[0] if isinstance(result, tuple) else result
        self.values[name] = np.array(tensor.reshape(self.rows, -1).numpy(), order="C")

    def watch(self, name: str, module: Any) -> None:
        module.register_forward_hook(lambda _module, _inputs, output: self.keep(name, output))

    def watch_input(self, name: str, module: Any) -> None:
        module.register_forward_pre_hook(lambda _module, inputs: self.keep(name, inputs))

    def watch_layer(self, scope: str, layer: Any, model_type: str) -> None:
        layer.register_forward_pre_hook(lambda *_: setattr(self, "scope", scope))
        modules = dict(layer.named_modules())
        # Keel's last op of a block includes the residual connection.
        attended = "attn.gate" if model_type.startswith("qwen3_5") else "attn.attend"
        mixed = "attn.out" if "self_attn" in modules else "delta.out"
        inputs = INPUT_OF | {attended: "self_attn.o_proj", mixed: "post_attention_layernorm"}
        outputs = OUTPUT_OF | {"moe.combine" if "mlp.experts" in modules else "mlp.down": ""}
        for watch, table in [(self.watch, outputs), (self.watch_input, inputs)]:
            for name, module in table.items():
                if module in modules:
                    watch(scope + name, modules[module])

    def run(self, model: Any, tokens: list[int]) -> None:
        family = sys.modules[type(model).__module__]
        rotate = family.apply_rotary_pos_emb

        def rotate_and_keep(*arguments: Any, **options: Any) -> Any:
            queries, keys = rotate(*arguments, **options)
            self.keep(self.scope + "attn.q_rope", queries.transpose(1, 2))
            self.keep(self.scope + "attn.k_rope", keys.transpose(1, 2))
            return queries, keys

        with mock.patch.object(family, "apply_rotary_pos_emb", rotate_and_keep):
            model(torch.tensor([tokens]))


def deal_value_heads(config: Any, arrays: dict[str, Any]) -> None:
    """In a GGUF file, and so in Keel's trace of it, value heads take the key heads in turn."""
    for name, values in arrays.items():
        if ".delta." not in name or name.endswith(".out"):
            continue
        keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
        size = 1 if name.endswith((".a", ".b")) else config.linear_value_head_dim
        grouped = values[:, -heads * size :].reshape(len(values), keys, -1, size)
        values[:, -heads * size :] = grouped.swapaxes(1, 2).reshape(len(values), -1)


def trace(path: Path, tokens: list[int], output: Path) -> None:
    model = load_model(path)
    tracer = Tracer(model, len(tokens))
    tracer.run(model, tokens)
    arrays = tracer.values | {"lm_head": tracer.values["lm_head"][-1:]}
    if not path.is_dir():
        deal_value_heads(model.config, arrays)
    ops = [
        {
            "name": name,
            "kernel": "transformers",
            "first_position": len(tokens) - len(values),
            "rows": len(values),
            "outputs": [{"width": values.shape[1], "type": "F32", "array": name}],
        }
        for name, values in arrays.items()
    ]
    document = {"format": "keel-trace", "version": 1, "producer": PRODUCER, "device": "cpu"}
    document |= {"model": model_hashes(path), "token_ids": tokens, "ops": ops}
    with output.open("wb") as file:
        np.savez(file, trace=np.frombuffer(json.dumps(document).encode(), np.uint8), **arrays)


def token_ids(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"[^][,\s]+", text)]


def encode(path: Path, prompt: str) -> list[int]:
    """AutoTokenizer would swap tokenizer.json's own pipeline for that of the model's family."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(**source_of(path))
    return list(tokenizer.encode(prompt))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    scoring = commands.add_parser("score", help="score an anchor's tokens, for --oracle")
    tracing = commands.add_parser("trace", help="trace a prompt, for keel diff")
    for command in scoring, tracing:
        command.add_argument("model", help="a folder, a GGUF file or a Hugging Face name")
    scoring.add_argument("anchor", type=Path, help="an anchor, JSON lines, or the npy layout")
    scoring.add_argument("output", type=Path)
    prompt = tracing.add_mutually_exclusive_group(required=True)
    prompt.add_argument("prompt", nargs="?")
    prompt.add_argument("--token-ids", type=token_ids)
    tracing.add_argument("-o", dest="output", type=Path, required=True)
    arguments = parser.parse_args(argv)
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists, and will not be overwritten")
    try:
        path = find_model(arguments.model)
        if arguments.command == "score":
            score(path, arguments.anchor, arguments.output)
        else:
            trace(path, arguments.token_ids or encode(path, arguments.prompt), arguments.output)
    except (OSError, ValueError, LookupError, ImportError) as error:
        parser.exit(2, f"oracle.py: {type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
