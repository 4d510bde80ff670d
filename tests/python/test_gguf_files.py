"""GGUF files as users have them: split, renamed, unusual and damaged."""

import json
import shutil
import struct

import gguf
import gguf_convert
import numpy as np
import pytest
from program import batch, keel, user

F32, Q4_0, IQ2_XS = 0, 2, 17


def result(build, model):
    request = {"messages": user("Hi"), "max_tokens": 2, "seed": 1, "return_logits_hash": True}
    (answer,) = batch(build, model, [request])
    return answer["system_fingerprint"], answer["choices"]


def refusal(build, model):
    message = keel(build, "inspect", model, status=2).stderr
    assert model.parent.name in message
    return message


@pytest.fixture(scope="module")
def whole(shelf):
    return shelf.tiny_gguf("llama")


@pytest.fixture(scope="module")
def three_parts(whole, llama_cpp, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("split") / "m"
    return llama_cpp.split(whole, prefix, "--no-tensor-first-split", "--split-max-tensors", 20)


@pytest.fixture
def parts(three_parts, tmp_path):
    return [tmp_path / shutil.copy(part, tmp_path) for part in three_parts]


def test_any_part_or_their_folder_gives_the_whole_model(build, whole, parts, tmp_path):
    expected = result(build, whole)
    for other in ["mmproj-F16.gguf", "imatrix.gguf", "._m.gguf", "config.json"]:
        (tmp_path / other).write_text("not a model")
    assert len(parts) == 3
    for model in [*parts, tmp_path]:
        assert result(build, model) == expected
        assert len(json.loads(keel(build, "tokenize", model, stdin="the").stdout)) == 2
    shutil.copy(whole, tmp_path / "stray.gguf")
    assert result(build, parts[0]) == expected
    assert "several GGUF models, such as m-00001-of-00003.gguf and stray" in refusal(
        build, tmp_path
    )


@pytest.mark.parametrize("name", ["M.GGUF", "sha256-0123", "my model (1).gguf"])
def test_the_name_of_a_file_does_not_matter(build, whole, tmp_path, name):
    assert result(build, shutil.copy(whole, tmp_path / name)) == result(build, whole)


DAMAGE = {
    "part 3 of 3 is missing": lambda parts: parts[2].unlink(),
    "cut short": lambda parts: parts[2].write_bytes(parts[2].read_bytes()[:-1]),
    "Git LFS pointer": lambda parts: parts[2].write_text("version https://git-lfs.github.com/spec"),
    "looks like a web page": lambda parts: parts[2].write_text("<!doctype html>" * 9),
    "only 0 bytes": lambda parts: parts[2].write_text(""),
    "part 2 of 3, not 3 of 3": lambda parts: shutil.copy(parts[1], parts[2]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_part_is_named(build, parts, cause):
    DAMAGE[cause](parts)
    message = refusal(build, parts[0])
    assert cause in message
    assert parts[2].name in message


def test_a_model_one_folder_down_is_pointed_out(build, whole, tmp_path):
    (tmp_path / "UD-Q4_K_XL").mkdir()
    model = shutil.copy(whole, tmp_path / "UD-Q4_K_XL")
    assert f"{model}: folders within" in refusal(build, tmp_path)


def test_parts_must_keep_their_names(build, parts, tmp_path):
    for part, name in zip(parts, ["a.gguf", "b.gguf"], strict=False):
        assert "must keep" in refusal(build, part.rename(tmp_path / name))
    assert f"{parts[0].name}: No such file" in refusal(build, parts[2])


# ---- Headers made by hand ----


def string(text, length=None):
    return struct.pack("<Q", length or len(text)) + text.encode()


def alignment(value):
    return string("general.alignment") + struct.pack("<II", 4, value)


def tensor(*sides, kind=F32, offset=0, name="t"):
    return string(name) + struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset)


def header(*tensors, key=None, version=3, counts=None):
    keys = [string("general.architecture") + struct.pack("<I", 8) + string("llama")]
    keys += [key] if key else []
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return b"".join([start, *keys, *tensors, bytes(512)])


HEADERS = [
    (header(tensor(2**32, 2**30)), "tensor t has an impossible dimension of 4294967296"),
    (header(tensor(4, 2**30, 2**30)), "impossible dimension of 1073741824"),
    (header(tensor(4, 0)), "impossible dimension of 0"),
    (header(tensor(2**31 - 1, 2**31 - 1)), "ends past the end"),
    (header(tensor(4, offset=2**20)), "ends past the end"),
    (header(tensor(64, offset=2**64 - 32)), "ends past the end"),
    (header(tensor(4, offset=4)), "not a multiple of 32"),
    (header(tensor(16), tensor(4, offset=32, name="u")), "tensor u overlaps t"),
    (header(tensor(4), tensor(4, offset=32)), "tensor t is also in"),
    (header(tensor(1, 1, 1, 1, 1)), "5 dimensions"),
    (header(tensor(33, kind=Q4_0)), "rows of 33 weights, but Q4_0 comes in blocks of 32"),
    (header(tensor(256, kind=IQ2_XS)), "tensor t has the type IQ2_XS, which is not supported"),
    (header(tensor(256, kind=999)), "tensor t has the type 999"),
    *[(header(key=alignment(value)), "general.alignment must be") for value in (0, 3, 2**31)],
    (header(key=string("k", 2**40)), "a key of 1099511627776 bytes"),
    (header(key=string("k") + struct.pack("<I", 8) + string("v", 2**40)), "k: its value runs past"),
    (header(key=string("k") + struct.pack("<IIQ", 9, 10, 2**61)), "k: its value runs past"),
    (header(key=string("k") + struct.pack("<IIQ", 9, 8, 2**63)), "k: its value runs past"),
    (header(key=string("k") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 99), "nest too deeply"),
    (header(key=string("k") + struct.pack("<I", 13)), "k: 13 is not a type"),
    (header(key=string("general.architecture")), "comes twice"),
    (header(counts=(2**60, 1)), "1152921504606846976 tensors"),
    (header(counts=(0, 2**60)), "1152921504606846976 keys"),
    (header(version=4), "version 4 is not supported"),
    (header(version=3 << 24), "big-endian"),
]


@pytest.mark.parametrize(("content", "cause"), HEADERS, ids=[cause for _, cause in HEADERS])
def test_no_size_is_trusted(build, tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    assert cause in refusal(build, tmp_path / "m.gguf")


def test_every_other_type_is_refused_by_its_name(build, tmp_path):
    supported = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
    for kind in gguf.GGMLQuantizationType:
        (tmp_path / "m.gguf").write_bytes(header(tensor(256, kind=kind)))
        is_refused = f"tensor t has the type {kind.name}," in refusal(build, tmp_path / "m.gguf")
        assert is_refused != (kind.name in supported.split())


# ---- Metadata ----


@pytest.fixture
def edited(shelf, tmp_path):
    """Gives a tiny model with other keys and tensors. None removes one."""

    def write(keys, tensors=None, name="llama"):
        out = gguf_convert.start(shelf.tiny_checkpoint(name), tmp_path / "m.gguf", pre="qwen2")
        gguf_convert.set_keys(out, keys)
        for tensor_name, values in (tensors or {}).items():
            out.tensors[0].pop(tensor_name, None)
            if values is not None:
                out.add_tensor(tensor_name, np.float32(values))
        gguf_convert.finish(out)
        return out.path

    return write


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "gemma3", 'is "gemma3"; Keel runs llama, qwen2'),
        ("general.type", "adapter", "only goes with a language model"),
        ("llama.block_count", None, "llama.block_count is missing"),
        ("llama.block_count", 1, "tensor blk.1.attn_k.bias has no place"),
        ("llama.block_count", 3, "tensor blk.2.attn_norm.weight is missing"),
        ("llama.embedding_length", 32, "[288, 64], but the metadata implies shape [288, 32]"),
        ("llama.attention.head_count", 0, "llama.attention.head_count is 0"),
        ("llama.attention.head_count_kv", [0, 0], "it must be a whole number"),
        ("llama.attention.head_count_kv", [2, 4], "the metadata implies shape [64, 64]"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "not finite"),
        ("llama.attention.head_count_kv", 3, "not a multiple of attention.head_count_kv (3)"),
        ("llama.expert_count", 8, "does not support experts"),
        ("llama.rope.dimension_count", 8, "rotating a part"),
        ("llama.rope.scaling.type", "longrope", "only none, linear and yarn"),
        ("tokenizer.ggml.model", "t5", '"t5" is not supported'),
        ("tokenizer.ggml.pre", "falcon", 'the pre-tokenizer "falcon"'),
        ("tokenizer.ggml.pre", None, "convert the model again"),
        ("tokenizer.ggml.tokens", [1, 2], "must be an array of strings"),
        ("tokenizer.ggml.token_type", [1, 1], "2 items for 288 tokens"),
        ("tokenizer.ggml.merges", ["a b"], 'needs "ab"'),
        ("tokenizer.ggml.merges", None, "merges is missing"),
        ("tokenizer.chat_template", 7, "tokenizer.chat_template: expected a string"),
    ],
)
def test_settings_that_keel_cannot_follow_are_refused(build, edited, key, value, cause):
    assert cause in refusal(build, edited({key: value}))


@pytest.mark.parametrize(
    ("name", "tensors", "cause"),
    [
        ("qwen35-moe", {"blk.0.ssm_a": None}, "tensor blk.0.ssm_a is missing"),
        ("qwen35-moe", {"blk.1.ffn_up_exps.weight": None}, "blk.1.ffn_up_exps.weight is missing"),
        ("qwen3-moe", {"blk.0.ffn_up_exps.weight": np.ones((32, 6, 64))}, "stacks 32 matrices"),
        ("llama", {"blk.0.attn_q.bias": np.ones(65)}, "shape [65]"),
        ("llama", {"blk.0.attn_k.weight": np.ones((31, 64))}, "shape [31, 64]"),
        ("llama", {"rope_freqs.weight": np.zeros(8)}, "item 0 of tensor rope_freqs.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(build, edited, name, tensors, cause):
    assert cause in refusal(build, edited({}, tensors, name))


def test_end_tokens_sampling_defaults_and_a_window(build, edited):
    keys = {
        "tokenizer.ggml.eos_token_id": 5,
        "tokenizer.ggml.eot_token_id": 6,
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.75,
        "llama.attention.sliding_window": 128,
    }
    model = edited(keys)
    facts = json.loads(keel(build, "inspect", model, "--json").stdout)
    assert facts["eos_tokens"] == [5, 6, 258]  # the last is <|im_end|>
    assert [facts["sampling"][key] for key in ("temperature", "top_k", "top_p")] == [0.5, 20, 0.75]
    assert facts["context_length"] == 128
    assert "sliding window" in facts["warnings"][0]
    requests = [{"messages": user("Hi"), "logit_bias": {end: 100}} for end in facts["eos_tokens"]]
    assert {each["usage"]["completion_tokens"] for each in batch(build, model, requests)} == {1}


@pytest.mark.parametrize(("pooling", "warns"), [("MEAN", True), ("LAST", False)])
def test_other_pooling_than_keels_is_warned_of(build, edited, pooling, warns):
    model = edited({"llama.pooling_type": int(gguf.PoolingType[pooling])})
    assert ("pooling_type" in keel(build, "inspect", model).stdout) == warns


def test_a_file_without_a_tokenizer_takes_ids(build, edited):
    model = edited({"tokenizer.ggml.model": "none"})
    assert batch(build, model, [{"prompt": [1, 2], "max_tokens": 1}])[0]["choices"]
    assert "has no tokenizer" in keel(build, "tokenize", model, status=2).stderr


def test_a_hybrid_with_no_recurrent_layer_need_not_state_their_sizes(build, shelf, edited):
    sizes = ["conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"]
    keys = {f"qwen35.ssm.{size}": None for size in sizes}
    expected = result(build, shelf.tiny_gguf("qwen35-all-full"))
    assert result(build, edited(keys, {}, "qwen35-all-full")) == expected
    assert "ssm.group_count" in refusal(build, edited(keys, {}, "qwen35"))
