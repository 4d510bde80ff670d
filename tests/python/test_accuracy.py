"""Prompt logprobs against transformers in float32. Run with -s to see the figures."""

import json
import subprocess
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

TOLERANCE = 0.002  # nats, as a mean over the prompt
TINY_LENGTH = 512

TEXT = """\
The keel is the first part of a wooden ship to be laid down. It runs from stem to stern, and every \
frame is fixed to it, so a builder who gets it wrong cannot put the error right later. Oak was the \
usual choice in northern yards, although elm lasts longer under water.

A sailing boat needs its keel for a second reason. Wind that fills the sails also pushes the hull \
sideways, and without a deep fin to resist that push the boat would drift instead of holding its \
course. Ballast at the bottom of the fin, often 35 to 45 percent of the whole weight, brings the \
boat upright again after a gust.

Question: A boat sails 12 nautical miles in 90 minutes. What is its speed?
Answer: Ninety minutes is 1.5 hours, and 12 / 1.5 = 8, so it makes 8 knots.

def speed_in_knots(miles: float, minutes: float) -> float:
    if minutes <= 0:
        raise ValueError("the time must be positive")
    return miles / (minutes / 60)

"We should have left before the tide turned," said Marta, looking at the grey line of the harbour \
wall. Her brother didn't answer. He was counting the seconds between the flashes of the \
lighthouse, as their grandfather had taught them, and he had just reached eleven for the third time.
"""


def keel_logprobs(build, folder, tokens, numerics="portable"):
    request = {"prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 0}
    command = [build / "keel", "batch", folder, "-", "--device", "cpu", "--numerics", numerics]
    result = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    logprobs = json.loads(result.stdout)["choices"][0]["logprobs"]["token_logprobs"]
    assert len(logprobs) == len(tokens)
    return torch.tensor(logprobs[1:], dtype=torch.float64)


@torch.no_grad()
def logprobs_of(model, tokens):
    ids = torch.tensor(tokens)
    logits = model(ids[None], use_cache=False).logits[0, :-1].double()
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def reference_logprobs(folder, tokens, dtype=torch.float32):
    """PyTorch's grouped matmul for experts refuses odd sizes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    return logprobs_of(model, tokens)


def mean_error(actual, expected):
    return (actual - expected).abs().mean().item()


@pytest.fixture(scope="module")
def text_tokens(smollm2):
    return transformers.AutoTokenizer.from_pretrained(smollm2).encode(TEXT)


def test_portable_on_smollm2(build, smollm2, text_tokens):
    expected = reference_logprobs(smollm2, text_tokens)
    error = mean_error(keel_logprobs(build, smollm2, text_tokens), expected)
    print(f"portable, {len(text_tokens)} tokens: {error:.5f}")
    assert error <= TOLERANCE


@pytest.mark.parametrize("length", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_hopper_errs_less_than_transformers_in_bf16(build, smollm2, text_tokens, length):
    tokens = text_tokens[:length]
    expected = reference_logprobs(smollm2, tokens)
    ours = mean_error(keel_logprobs(build, smollm2, tokens, "hopper"), expected)
    theirs = mean_error(reference_logprobs(smollm2, tokens, torch.bfloat16), expected)
    print(f"hopper, {len(tokens)} tokens: {ours:.5f}; transformers in BF16: {theirs:.5f}")
    assert ours < theirs


@dataclass
class Case:
    family: str
    config: dict = field(default_factory=dict)
    rope: dict = field(default_factory=dict)
    dtypes: tuple = (torch.bfloat16,)  # dealt to the tensors in turn
    old_layout: bool = False
    sharded: bool = False
    fused_experts: bool = False
    # Rotary keys to change, one at a time, to show that the comparison would notice.
    controls: dict = field(default_factory=dict)


SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 78,
    "intermediate_size": 139,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "vocab_size": 211,
    "max_position_embeddings": 1024,
}
PLAIN = {"rope_type": "default"}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR, FULL = "linear_attention", "full_attention"
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 19,
    "linear_value_head_dim": 21,
    "head_dim": 24,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
HYBRID_EXPERTS = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 41}
SECTIONS = {"mrope_section": [2, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}

CASES = {
    "qwen3": Case("qwen3", rope={"rope_theta": 1e6}, controls={"rope_theta": 1e4}),
    "qwen3-tied": Case("qwen3", {"tie_word_embeddings": True}),
    "qwen3-bias": Case("qwen3", {"attention_bias": True, "rms_norm_eps": 0.05}),
    "qwen3-sharded": Case("qwen3", sharded=True),
    "qwen2": Case("qwen2", {"head_dim": 14, "num_key_value_heads": 1}),
    "qwen2-tied-f16": Case("qwen2", {"tie_word_embeddings": True}, dtypes=(torch.float16,)),
    "llama-f32": Case("llama", {"num_key_value_heads": 6}, dtypes=(torch.float32,)),
    "llama-mixed": Case("llama", dtypes=(torch.bfloat16, torch.float16, torch.float32)),
    "llama-attention-bias": Case("llama", {"attention_bias": True}),
    "llama-mlp-bias": Case("llama", {"mlp_bias": True}),
    "mistral": Case("mistral", {"sliding_window": None, "head_dim": 128}),
    "mistral-whole-window": Case(
        "mistral", {"sliding_window": TINY_LENGTH, "max_position_embeddings": TINY_LENGTH}
    ),
    "linear": Case("llama", rope={"rope_type": "linear", "factor": 3.0}, controls=PLAIN),
    "llama3": Case(
        "llama", rope=LLAMA3, controls={"low_freq_factor": 2.0, "high_freq_factor": 8.0}
    ),
    "llama3-old-layout": Case("llama", rope=LLAMA3, old_layout=True, controls=PLAIN),
    "yarn": Case("qwen3", rope=YARN, controls={"attention_factor": 1.0, "truncate": False}),
    "yarn-old-layout": Case("qwen2", rope=YARN, old_layout=True, controls=PLAIN),
    "yarn-attention-factor": Case(
        "qwen3", rope=YARN | {"attention_factor": 0.8}, controls={"attention_factor": None}
    ),
    "yarn-mscale": Case(
        "llama", rope=YARN | {"mscale": 0.5, "mscale_all_dim": 2.0}, controls={"mscale": None}
    ),
    "yarn-betas": Case(
        "qwen3",
        rope=YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        controls={"beta_fast": None, "beta_slow": None, "truncate": True},
    ),
    "qwen3.5": Case("qwen3_5_text", HYBRID, controls={"partial_rotary_factor": 0.5}),
    "qwen3.5-tied-bias": Case(
        "qwen3_5_text",
        HYBRID | {"tie_word_embeddings": True, "attention_bias": True, "rms_norm_eps": 0.05},
        dtypes=(torch.bfloat16, torch.float16, torch.float32),
    ),
    "qwen3.5-all-linear": Case(
        "qwen3_5_text", HYBRID | {"layer_types": [LINEAR] * 3, "linear_conv_kernel_dim": 2}
    ),
    "qwen3.5-all-full-unrotated": Case(
        "qwen3_5_text", HYBRID | {"layer_types": [FULL] * 3}, {"partial_rotary_factor": 0.0}
    ),
    "qwen3.5-yarn": Case("qwen3_5_text", HYBRID, YARN | SECTIONS, controls=PLAIN),
    "qwen3.5-yarn-old-layout": Case(
        "qwen3_5_text", HYBRID, YARN | SECTIONS, old_layout=True, controls=PLAIN
    ),
    "qwen3.5-moe": Case("qwen3_5_moe_text", HYBRID_EXPERTS),
    "qwen3.5-moe-fused": Case("qwen3_5_moe_text", HYBRID_EXPERTS, fused_experts=True),
    "qwen3-moe": Case("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, sharded=True),
    "qwen3-moe-unnormalized-fused": Case("qwen3_moe", EXPERTS, fused_experts=True),
    "qwen3-moe-dense-layers": Case(
        "qwen3_moe",
        EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}


def randomize(model):
    """Activations of about 1, attention sharp enough for positions to matter, and states that
    last from one token to hundreds. transformers starts each gain where it has no effect."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(0, 1.2 * weight.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            weight.uniform_(-6, 1)
        else:
            weight.normal_(0 if name.endswith("bias") else weight[0].item(), 0.3)


def to_old_layout(path):
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    path.write_text(json.dumps(config))


@torch.no_grad()
def write_tiny_model(case, folder):
    settings = SIZES | {"rope_parameters": PLAIN | {"rope_theta": 10000.0} | case.rope}
    config = transformers.AutoConfig.for_model(case.family, **settings | case.config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.save_pretrained(
        folder,
        max_shard_size="200KB" if case.sharded else "1GB",
        save_original_format=not case.fused_experts,
    )
    files = sorted(folder.glob("*.safetensors"))
    assert (len(files) > 1) == case.sharded
    for file in files:
        tensors = sorted(load_file(file).items())
        assert any("gate_up_proj" in name for name, _ in tensors) == case.fused_experts
        narrowed = {
            name: tensor.to(case.dtypes[i % len(case.dtypes)], copy=True)
            for i, (name, tensor) in enumerate(tensors)
        }
        file.unlink()
        save_file(narrowed, file, {"format": "pt"})
    if case.old_layout:
        to_old_layout(folder / "config.json")


def control_errors(case, folder, tokens, expected):
    """How far transformers itself moves when one rotary key is changed."""
    path = folder / "config.json"
    original = path.read_text()
    for key, value in case.controls.items():
        config = json.loads(original)
        config["rope_scaling" if case.old_layout else "rope_parameters"][key] = value
        path.write_text(json.dumps(config))
        yield mean_error(reference_logprobs(folder, tokens), expected)


@pytest.mark.parametrize("name", CASES)
def test_portable_on_a_tiny_model(build, tmp_path, name):
    torch.manual_seed(0)
    write_tiny_model(CASES[name], tmp_path)
    tokens = torch.randint(211, (TINY_LENGTH,)).tolist()
    expected = reference_logprobs(tmp_path, tokens)
    error = mean_error(keel_logprobs(build, tmp_path, tokens), expected)
    controls = list(control_errors(CASES[name], tmp_path, tokens, expected))
    print(f"{name}: {error:.5f}", *(f"control {control:.3f}" for control in controls))
    assert error <= TOLERANCE
    assert all(control > 10 * TOLERANCE for control in controls)


@torch.no_grad()
def test_the_text_model_of_a_multimodal_checkpoint(build, tmp_path):
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=SIZES | HYBRID_EXPERTS | {"rope_parameters": PLAIN | SECTIONS},
        vision_config=vision | {"out_hidden_size": SIZES["hidden_size"], "patch_size": 2},
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    randomize(model)
    model.save_pretrained(tmp_path)
    tokens = torch.randint(211, (TINY_LENGTH,)).tolist()
    error = mean_error(keel_logprobs(build, tmp_path, tokens), logprobs_of(model.eval(), tokens))
    print(f"multimodal: {error:.5f}")
    assert error <= TOLERANCE
    report = subprocess.run([build / "keel", "inspect", tmp_path], capture_output=True, text=True)
    assert "model.visual." in report.stdout + report.stderr
