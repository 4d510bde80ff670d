"""Runs the keel program, and writes a model that says what a test tells it to."""

import json
import re
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors

TIMEOUT = 120  # seconds; only a hang takes this long


def keel(build, *arguments, stdin=b"", status=0):
    """Runs keel and checks its exit status. The output must be UTF-8."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    command = [build / "keel", *map(str, arguments)]
    result = subprocess.run(command, input=data, capture_output=True, timeout=TIMEOUT)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert result.returncode == status, result.stdout[:2000] + result.stderr
    return result


def batch(build, model, requests, *flags, status=0):
    """The answers to a list of requests, each a dict or a line's own text."""
    lines = [each if isinstance(each, str) else json.dumps(each) for each in requests]
    result = keel(build, "batch", model, "-", *flags, stdin="\n".join(lines), status=status)
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(answers) == len(requests)
    return answers


def is_sanitized(build):
    return bool(re.search(rb"__[at]san_init", (build / "keel").read_bytes()))


def file_size_limit(size, fatal=False):
    """For preexec_fn. A write past `size` fails as on a full disk, or kills the process there."""

    def set_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return set_limit


def peak_memory(build, model, lines, *flags):
    """The most bytes that keel batch has had resident by the time it has answered the lines."""
    if is_sanitized(build):
        pytest.skip("a sanitizer's memory is not Keel's")
    command = [build / "keel", "batch", model, "-", *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process, ThreadPoolExecutor() as pool:
        pool.submit(lambda: (process.stdin.write(lines), process.stdin.flush()))
        answers = [process.stdout.readline() for _ in lines.splitlines()]
        status = Path(f"/proc/{process.pid}/status").read_text()
    assert all('"choices"' in answer for answer in answers)
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def user(text):
    return [{"role": "user", "content": text}]


CONTROL = ["<unk>", "<s>", "<|turn|>", "<|bot|>", "<|x|>", "<|five|>", "<|six|>", "</s>"]
LETTERS = ["▁", *"abcdefghijklmnopqrstuvwxyzA"]
WORDS = ["go▁E", "ND", "!x", "Go▁E", "N", "D", "ok", "Hello", "▁there", "\x1b[2J", "\x9b"]
PIECES = CONTROL + [f"<0x{byte:02X}>" for byte in range(256)] + LETTERS + WORDS
ID = {piece: index for index, piece in enumerate(PIECES)}
VOCABULARY = 320  # wider than the tokenizer, as some real heads are
CONTEXT = 256

# After each of these tokens the model strongly favours the next. The letters only start a script.
SCRIPTS = [
    ["<|bot|>", "Hello", "▁there", "</s>"],
    ["a", "go▁E", "ND", "!x", "</s>"],
    ["b", "Go▁E", "N", "D", "</s>"],
    ["c", "<0xF0>", "<0x9F>", "<0xA6>", "<0x8A>", "</s>"],
    ["d", "<0xFF>", "ok", "</s>"],
    ["e", "\x1b[2J", "\x9b", "<0x0D>", "<0x07>", "</s>"],
    ["f", "<|x|>", "ok"],
    ["g", "A", "</s>"],
    ["g", "<0x41>"],
    ["z", "z"],
]

TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
)


def scripted_logits():
    """Row t holds the logits that follow token t, whatever came before it."""
    logits = np.random.default_rng(0).normal(size=(VOCABULARY, VOCABULARY))
    for rank, script in enumerate(SCRIPTS):
        for before, after in pairwise(script):
            logits[ID[before], ID[after]] = 20 - rank / 4
    return logits


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE(ID, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", ID["<s>"])]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_scripted_model(folder: Path, tokenizer=True, logits=None, **generation):
    """A Llama whose layer adds nothing to a one-hot embedding, so its head is a table of logits."""
    logits = scripted_logits() if logits is None else logits
    width, inner = len(logits), 32
    layer = {
        "input_layernorm": np.ones(width),
        "post_attention_layernorm": np.ones(width),
        **{f"self_attn.{name}_proj": np.zeros((inner, width)) for name in "qkv"},
        "self_attn.o_proj": np.zeros((width, inner)),
        **{f"mlp.{name}_proj": np.zeros((inner, width)) for name in ["gate", "up"]},
        "mlp.down_proj": np.zeros((width, inner)),
    }
    weights = {f"model.layers.0.{name}": value for name, value in layer.items()} | {
        "model.embed_tokens": np.eye(width) * width**0.5,
        "model.norm": np.ones(width),
        "lm_head": logits.T / width**0.5,
    }
    tensors = {f"{name}.weight": np.ascontiguousarray(w, np.float32) for name, w in weights.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": width,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": inner,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-9,
        "tie_word_embeddings": False,
        "eos_token_id": 5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": [5, 6], **generation}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    if tokenizer:
        write_tokenizer(folder)
    return folder
