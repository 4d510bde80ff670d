"""Both numerics profiles and sampling in numpy, written from docs/numerics.md.

It follows the page and not the C, so that the page stays enough to reproduce Keel's bits. Arrays
are float32 unless stated, and a Python number beside one is rounded to float32 first. Only finite
values are handled, and nothing inexact is taken from a maths library.
"""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import xxhash

f32, f64 = np.float32, np.float64
LOG2_E = f32(1.44269502)
MASK = 2**64 - 1

# ---- Conventions ----


def fma(a, b, c):
    """The product is exact in float64. Rounding the sum to odd makes the second rounding safe."""
    product, c = f64(f32(a)) * f64(f32(b)), f64(f32(c))
    total = product + c
    share = total - product
    error = (product - (total - share)) + (c - share)
    toward_zero = total.view(np.int64) - (error * total < 0)
    return f32((toward_zero | (error != 0)).view(f64))


def fma64(a, b, c):
    return float(Fraction(a) * Fraction(b) + Fraction(c))


def bf16(x):
    bits = x.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(f32)


def f16(x):
    return f32(np.clip(x, -65504, 65504).astype(np.float16))


def groups(x, size):
    """Cuts the last axis into groups, the last filled with zeros."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return np.pad(x, padding).reshape(*x.shape[:-1], -1, size)


def folded_sum(x, lanes):
    """Adds x[..., i] to running sum i mod lanes, and folds the sums."""
    sums = sum(np.moveaxis(groups(x, lanes), -2, 0))
    while lanes > 1:
        lanes //= 2
        sums = sums[..., :lanes] + sums[..., lanes:]
    return sums


# ---- Elementary functions ----

LN2, LN2_REST = float.fromhex("0x1.62e42fefa39efp-1"), float.fromhex("0x1.abc9e3b39803fp-56")


def log(x):
    m, n = math.frexp(x)
    if m < 0.75:
        m, n = 2 * m, n - 1
    t, s = (m - 1) / (m + 1), 0
    for k in range(25, 0, -2):
        s = fma64(s, t * t, 1 / k)
    return fma64(n, LN2, 2 * t * s)


def exp(x):
    n = math.floor(x / LN2 + 0.5)
    r, s = fma64(-n, LN2_REST, fma64(-n, LN2, x)), 1
    for k in range(15, 0, -1):
        s = fma64(s, r / k, 1)
    return math.ldexp(s, n)


def horner(x, p, *coefficients):
    for coefficient in coefficients:
        p = fma(p, x, coefficient)
    return p


def power(x, *coefficients):
    z = x + 12583039
    return horner(x - (z - 12583039), *coefficients, 1) * (z.view(np.uint32) << 23).view(f32)


def exp2(x):
    return power(x, 1.5353362e-4, 1.3398874e-3, 9.6184374e-3, 5.5503324e-2, 0.24022648, 0.69314718)


def coarse(x):
    return power(x, 0.05500893, 0.24221097, 0.69328293)


def exp32(x):
    return exp2(np.maximum(x * LOG2_E, -125))


def sigmoid(g):
    return 1 / (1 + exp2(np.clip(g * -LOG2_E, -125, 125)))


def softplus(x):
    e = exp32(-abs(x))
    s = e / (2 + e)
    p = horner(s * s, 0.15384616, 0.18181819, 0.22222222, 0.28571430, 0.4, 0.66666669, 2)
    return fma(p, s, np.maximum(x, 0))


def pow2(n):
    return np.where(n < -126, 0, np.ldexp(f32(1), np.maximum(n, -126).astype(np.int32)))


def sincos(t):
    z = fma(t, 0.63661975, 12582912)
    n = z - 12582912
    r = fma(n, 1.7151245e-15, fma(n, 4.3711388e-8, fma(n, -1.57079637, t)))
    w = r * r
    s = fma(horner(w, 2.7557319e-6, -1.9841270e-4, 8.3333338e-3, -0.16666667) * w, r, r)
    c = horner(w, -2.7557319e-7, 2.4801588e-5, -1.3888889e-3, 4.1666668e-2, -0.5, 1)
    quadrant = z.view(np.int32) % 4
    return np.choose(quadrant, [c, -s, -c, s]), np.choose(quadrant, [s, c, -s, -c])


# ---- Rotary frequencies (docs/models.md) ----


def llama3_frequencies(plain, rope):
    factor, length = rope["factor"], rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    wavelength = (1 / plain) * (2 * math.pi)
    s = ((1 / wavelength) * length - low) / (high - low)
    blend = (1 - s) * plain / factor + s * plain
    bands = [wavelength > length / low, wavelength < length / high]
    return np.select(bands, [plain / factor, plain], blend)


def yarn_frequencies(period, rope):
    size, length = 2 * len(period), rope["original_max_position_embeddings"]
    low, high = (
        size * log(length / (turns * 2 * math.pi)) / (2 * log(rope["rope_theta"]))
        for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    if low == high:
        high += 0.001
    kept = 1 - np.clip((np.arange(len(period), dtype=f32) - low) / (high - low), 0, 1)
    return (1 / (rope["factor"] * period)) * (1 - kept) + (1 / period) * kept


def yarn_amplitude(rope):
    def m(x):
        return 0.1 * x * log(rope["factor"]) + 1

    if "attention_factor" in rope:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return m(rope["mscale"]) / m(rope["mscale_all_dim"])
    return m(1)


def rotary(size, rope):
    """The frequencies of a rotary width, and their amplitude."""
    exponents = np.arange(0, size, 2, dtype=f32) / size
    period = f32([exp(float(e) * log(float(f32(rope["rope_theta"])))) for e in exponents])
    if rope["rope_type"] == "yarn":
        return yarn_frequencies(period, rope), yarn_amplitude(rope)
    if rope["rope_type"] == "llama3":
        return llama3_frequencies(1 / period, rope), 1
    if rope["rope_type"] == "linear":
        return 1 / period / rope["factor"], 1
    return 1 / period, 1


# ---- The profiles. A chain runs along the last axis, and broadcasts over the others. ----


@dataclass
class Quantized:
    levels: np.ndarray  # [row, group, weight]
    zero: int
    scales: np.ndarray  # [row, group, 1]
    mins: np.ndarray | None

    def __getitem__(self, rows):
        mins = 0 if self.mins is None else self.mins[rows]
        return (self.scales[rows] * f32(self.levels[rows] - self.zero) - mins).reshape(
            len(rows), -1
        )


def quantize(staged):
    """The whole numbers of the inputs, and the step of each."""
    blocks = groups(staged, 32)
    largest = abs(blocks).max(-1, keepdims=True)
    n = np.where(largest < 2**-120, 0, np.rint(blocks * (127 / np.maximum(largest, 2**-120))))
    return n.reshape(staged.shape), np.repeat(largest / 127, 32, -1).reshape(staged.shape)


class Portable:
    round = staticmethod(f32)
    cache = staticmethod(f16)
    weigh = staticmethod(exp2)

    def chain(self, a, b):
        s = 0
        for i in range(a.shape[-1]):
            s = fma(a[..., i], b[..., i], s)
        return s

    def dot(self, weight, staged):
        runs = range(0, weight.shape[-1], 128)
        return sum(self.chain(weight[..., i : i + 128], staged[..., i : i + 128]) for i in runs)

    def quantized_dot(self, weight, staged):
        size, total = weight.levels.shape[-1], 0
        n, steps = quantize(staged)
        for run in range(0, staged.shape[-1], 128):
            s = 0
            for i in range(run, min(run + 128, staged.shape[-1]), size):
                inputs, step, group = n[..., i : i + size], steps[..., i], np.s_[:, i // size]
                products = ((weight.levels[group] - weight.zero) * inputs).sum(-1)
                s = fma(products, weight.scales[group].T * step, s)
                if weight.mins is not None:
                    s = fma(-weight.mins[group].T, step * inputs.sum(-1), s)
            total = total + s
        return total

    def total_weight(self, w):
        return folded_sum(w, 16)


def exponent(x):
    """Zeros get one so low that neither they nor their products count."""
    return np.where(x == 0, -1000, np.maximum(np.frexp(x)[1] - 1, -126))


def tensor_core_step(a, b, s, kept, least):
    """The truncated terms are small whole numbers of units, so float64 adds them exactly."""
    top = np.maximum((exponent(a) + exponent(b)).max(-1), np.maximum(exponent(s), least))
    unit = np.ldexp(1.0, top - kept)
    total = (np.trunc(f64(a) * f64(b) / unit[..., None]).sum(-1) + np.trunc(s / unit)) * unit
    nearest = f32(total)
    return np.where(abs(nearest) > abs(total), np.nextafter(nearest, f32(0)), nearest) + 0


class TensorCores:
    round = cache = staticmethod(bf16)

    def __init__(self, step, kept, least):
        self.step, self.kept, self.least = step, kept, least

    def weigh(self, x):
        return bf16(coarse(x))

    def chain(self, a, b):
        s = f32(0)
        for i in range(0, a.shape[-1], self.step):
            part = np.s_[..., i : i + self.step]
            s = tensor_core_step(a[part], b[part], s, self.kept, self.least)
        return s

    def dot(self, weight, staged):
        return self.chain(bf16(weight), staged)

    def quantized_dot(self, weight, staged):
        scales = f64(bf16(weight.scales))
        offsets = scales * weight.zero if weight.mins is None else bf16(weight.mins)
        mantissas, exponents = np.frexp(scales * weight.levels - offsets)
        operands = f32(np.ldexp(np.rint(mantissas * 256), exponents - 8 - 32))
        return self.chain(operands.reshape(len(operands), -1), staged) * 2**32

    def total_weight(self, w):
        return self.chain(w, np.ones_like(w))[..., None]


PROFILES = {
    "portable": Portable(),
    "hopper": TensorCores(step=16, kept=25, least=-133),
    "ampere": TensorCores(step=8, kept=24, least=-132),
}

# ---- The forward pass ----


def squares(x):
    squared = groups(x * x, 16)
    p = squared[..., :8] + squared[..., 8:]
    while p.shape[-1] > 1:
        p = p[..., 0::2] + p[..., 1::2]
    return folded_sum(p[..., 0], 32)


def inverse_rms(x, eps):
    return 1 / np.sqrt(squares(x) / x.shape[-1] + eps)


def rotate(x, frequency, amplitude):
    """x is [head, position, size]."""
    c, s = (each * amplitude for each in sincos(f32(range(x.shape[1]))[:, None] * frequency))
    a, b, rest = np.split(x, [len(frequency), 2 * len(frequency)], -1)
    return np.concatenate([fma(a, c, -(b * s)), fma(b, c, a * s), rest], -1)


def swiglu(g, u):
    return g * sigmoid(g) * u


def attend(profile, q, k, v):
    """q, k, v and the result are [head, position, size]."""
    heads, count, size = q.shape
    k, v = (np.repeat(profile.cache(x), heads // len(x), 0)[:, None] for x in (k, v))
    scale = f32(1.4426950408889634 / math.sqrt(size))
    tops = np.full((heads, count, 1), -1e30, f32)
    totals = np.zeros((heads, count, size + 1), f32)  # the last column is the weight
    for start in range(0, count, 128):
        rows, split = np.s_[:, start:], np.s_[:, :, start : start + 128]
        score = profile.chain(profile.round(q[rows])[:, :, None], k[split])
        seen = np.tri(*score.shape[1:], dtype=bool)
        score = np.where(seen, score, -1e30)
        m = np.ceil(score.max(-1, keepdims=True) * scale)
        w = np.where(seen, profile.weigh(np.maximum(fma(score, scale, -m), -64)), 0)
        part = profile.chain(w[:, :, None], v[split].swapaxes(2, 3))
        part = np.concatenate([part, profile.total_weight(w)], -1)
        top = np.maximum(tops[rows], m)
        totals[rows] = fma(part, pow2(m - top), totals[rows] * pow2(tops[rows] - top))
        tops[rows] = top
    return totals[..., :-1] * (1 / totals[..., -1:])


def convolve(x, taps):
    """x is [position, channel], and taps [channel, tap]."""
    padded = np.pad(x, [(taps.shape[-1] - 1, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps.shape[-1], 0)
    s = PROFILES["portable"].chain(taps, windows)
    return s * sigmoid(s)


def recall(state, x):
    """The state is [head, column, key size], and x [head, 1, key size]."""
    lanes = (groups(each, 8).swapaxes(-1, -2) for each in (state, x))
    return folded_sum(PROFILES["portable"].chain(*lanes), 8)


def delta_rule(q, k, v, decay, strength):
    """Each argument, like the result, is [position, value head, ...]."""
    q = q * (1 / np.sqrt(squares(q) + 1e-6) * (1 / math.sqrt(q.shape[-1])))
    k = k * (1 / np.sqrt(squares(k) + 1e-6))
    state, out = np.zeros((*v.shape[1:], k.shape[-1]), f32), np.empty_like(v)
    for t in range(len(v)):
        key, kept = k[t, :, None], decay[t, :, None, None]
        delta = fma(-kept, recall(state, key), v[t, :, :, None]) * strength[t, :, None, None]
        state = fma(key, delta, state * kept)
        out[t] = recall(state, q[t, :, None])[..., 0]
    return out


@dataclass
class Model:
    profile: Portable | TensorCores
    config: dict
    tensors: dict

    def gain(self, norm):
        zero_centred = "qwen3_5" in self.config["model_type"] and "linear_attn" not in norm
        return self.tensors[f"{norm}.weight"] + zero_centred

    def linear(self, x, name, norm=None, profile=None):
        profile, weight = profile or self.profile, self.tensors[f"{name}.weight"]
        dot = profile.quantized_dot if isinstance(weight, Quantized) else profile.dot
        y = dot(weight, profile.round(x * self.gain(norm) if norm else x)[:, None])
        y = y * inverse_rms(x, self.config["rms_norm_eps"]) if norm else y
        return y + self.tensors[f"{name}.bias"] if f"{name}.bias" in self.tensors else y

    def head_norm(self, x, norm):
        return x * inverse_rms(x, self.config["rms_norm_eps"]) * self.gain(norm)

    def attention(self, h, module, norm):
        size, rope = self.config["head_dim"], self.config["rope_parameters"]
        q, k, v = (self.linear(h, f"{module}.{name}_proj", norm) for name in "qkv")
        gated = "qwen3_5" in self.config["model_type"]
        if gated:
            q, gate = np.split(q.reshape(len(h), -1, 2 * size), 2, -1)
        q, k, v = (x.reshape(len(h), -1, size).swapaxes(0, 1) for x in (q, k, v))
        if f"{module}.q_norm.weight" in self.tensors:
            q, k = self.head_norm(q, f"{module}.q_norm"), self.head_norm(k, f"{module}.k_norm")
        turns = rotary(int(size * rope.get("partial_rotary_factor", 1)), rope)
        o = attend(self.profile, rotate(q, *turns), rotate(k, *turns), v).swapaxes(0, 1)
        o = o * sigmoid(gate) if gated else o
        return self.linear(o.reshape(len(h), -1), f"{module}.o_proj")

    def delta_net(self, h, module, norm):
        parts = ("qkv", "z", "a", "b")
        x, z, a, b = (self.linear(h, f"{module}.in_proj_{part}", norm) for part in parts)
        heads, size = a.shape[-1], self.config["linear_key_head_dim"]
        width = self.config["linear_num_key_heads"] * size
        x = convolve(x, self.tensors[f"{module}.conv1d.weight"][:, 0])
        q, k, v = np.split(x, [width, 2 * width], -1)
        q, k = (np.repeat(y.reshape(len(h), -1, size), heads * size // width, 1) for y in (q, k))
        rate = f32([-exp(float(x)) for x in np.clip(self.tensors[f"{module}.A_log"], -80, 80)])
        decay = exp32(np.clip(rate * softplus(a + self.tensors[f"{module}.dt_bias"]), -44, 0))
        o = delta_rule(q, k, v.reshape(len(h), heads, -1), decay, sigmoid(b))
        o = self.head_norm(o, f"{module}.norm").reshape(z.shape)
        return self.linear(swiglu(z, o), f"{module}.out_proj")

    def mlp(self, h, module, norm):
        g, u = (self.linear(h, f"{module}.{name}_proj", norm) for name in ("gate", "up"))
        return self.linear(swiglu(g, u), f"{module}.down_proj")

    def experts(self, h, module, norm):
        logits = self.linear(h, f"{module}.gate", norm, PROFILES["portable"])
        chosen = ranked(logits)[:, : self.config["num_experts_per_tok"]]
        shares = exp32(logits - logits.max(-1, keepdims=True))
        weights = np.take_along_axis(shares, chosen, -1)
        normalized = self.config.get("norm_topk_prob", "qwen3_5" in self.config["model_type"])
        weights /= sum(weights.T)[:, None] if normalized else folded_sum(shares, 32)
        results, s = np.empty((*chosen.shape, h.shape[-1]), f32), 0
        for expert in np.unique(chosen):
            rows, slots = np.nonzero(chosen == expert)
            results[rows, slots] = self.mlp(h[rows], f"{module}.experts.{expert}", norm)
        for slot in range(chosen.shape[-1]):
            s = fma(weights[:, slot, None], results[:, slot], s)
        if f"{module}.shared_expert_gate.weight" in self.tensors:
            c = self.linear(h, f"{module}.shared_expert_gate", norm, PROFILES["portable"])
            s = fma(sigmoid(c), self.mlp(h, f"{module}.shared_expert", norm), s)
        return s

    def layer(self, h, name):
        if f"{name}.linear_attn.A_log" in self.tensors:
            h = h + self.delta_net(h, f"{name}.linear_attn", f"{name}.input_layernorm")
        else:
            h = h + self.attention(h, f"{name}.self_attn", f"{name}.input_layernorm")
        block = self.experts if f"{name}.mlp.gate.weight" in self.tensors else self.mlp
        return h + block(h, f"{name}.mlp", f"{name}.post_attention_layernorm")


def forward(profile, config, tensors, tokens):
    """The logits that follow each token."""
    model, h = Model(profile, config, tensors), tensors["model.embed_tokens.weight"][tokens]
    for i in range(config["num_hidden_layers"]):
        h = model.layer(h, f"model.layers.{i}")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return model.linear(h, head, "model.norm")


def logits_hash(rows):
    h = 0
    for row in rows:
        h = (h * 0x9E3779B97F4A7C15 + xxhash.xxh3_64_intdigest(row.astype("<f4").tobytes())) & MASK
    return f"{h:016x}"


# ---- Logprobs and sampling ----


def masses(logits, scale):
    return (exp2(np.maximum((logits - logits.max()) * scale, -64)) * 2**40).astype(np.int64)


def ranked(logits):
    return np.argsort(-logits, kind="stable")


def logprobs(logits):
    return f32(f64(logits) - f64(logits.max()) - log(int(masses(logits, LOG2_E).sum()) / 2**40))


def mix(x):
    """Takes an int, or an array of uint64."""
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def edited(logits, request, output):
    logits, penalty = logits.copy(), request.get("repetition_penalty", 1)
    for token, bias in request.get("logit_bias", {}).items():
        logits[int(token)] += bias
    for token in {*request["prompt"], *output}:
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, count in Counter(output).items():
        logits[token] -= request.get("frequency_penalty", 0) * f32(count)
        logits[token] -= request.get("presence_penalty", 0)
    return logits


def draw(logits, request, choice, output):
    """The token that follows the request's prompt and the output so far."""
    logits = edited(logits, request, output)
    rank = ranked(logits)
    with np.errstate(divide="ignore", over="ignore"):
        scale = LOG2_E / request.get("temperature", 1)
    if np.isinf(scale):
        return int(rank[0])
    mass = masses(logits, scale)
    mass[mass < int(f32(request.get("min_p", 0)) * 2**40)] = 0
    if request.get("top_k", 0) > 0:
        mass[rank[request["top_k"] :]] = 0
    if (top_p := float(f32(request.get("top_p", 1)))) < 1:
        needed = max(1, int(mass.sum()) * int(top_p * 2**64) >> 64)
        mass[rank[np.searchsorted(mass[rank].cumsum(), needed) + 1 :]] = 0
    position = len(request["prompt"]) + len(output)
    random = mix(mix(mix(request["seed"] & MASK) ^ choice) ^ position)
    return int(np.argmax(mass.cumsum() > int(mass.sum()) * random >> 64))
