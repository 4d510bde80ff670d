"""Both numerics profiles and sampling in numpy, written from docs/numerics.md.

It follows the page and not the C, so that the page stays enough to reproduce Keel's bits. Arrays
are float32 unless stated, and a Python number beside one is rounded to float32 first. Only finite
values are handled, and nothing inexact is taken from a maths library.
"""

import math
from collections import Counter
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
    """The frequencies of a head, and their amplitude."""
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

    def total_weight(self, w):
        return folded_sum(w, 16)


def exponent(x):
    """Zeros get one so low that neither they nor their products count."""
    return np.where(x == 0, -1000, np.maximum(np.frexp(x)[1] - 1, -126))


def tensor_core_step(a, b, s):
    """The truncated terms are small whole numbers of units, so float64 adds them exactly."""
    top = np.maximum((exponent(a) + exponent(b)).max(-1), np.maximum(exponent(s), -133))
    unit = np.ldexp(1.0, top - 25)
    total = (np.trunc(f64(a) * f64(b) / unit[..., None]).sum(-1) + np.trunc(s / unit)) * unit
    nearest = f32(total)
    return np.where(abs(nearest) > abs(total), np.nextafter(nearest, f32(0)), nearest) + 0


class Hopper:
    round = cache = staticmethod(bf16)

    def weigh(self, x):
        return bf16(coarse(x))

    def chain(self, a, b):
        s = f32(0)
        for i in range(0, a.shape[-1], 16):
            s = tensor_core_step(a[..., i : i + 16], b[..., i : i + 16], s)
        return s

    def dot(self, weight, staged):
        return self.chain(bf16(weight), staged)

    def total_weight(self, w):
        return self.chain(w, np.ones_like(w))[..., None]


PROFILES = {"portable": Portable(), "hopper": Hopper()}

# ---- The forward pass ----


def inverse_rms(x, eps):
    squared = groups(x * x, 16)
    p = squared[..., :8] + squared[..., 8:]
    while p.shape[-1] > 1:
        p = p[..., 0::2] + p[..., 1::2]
    return 1 / np.sqrt(folded_sum(p[..., 0], 32) / x.shape[-1] + eps)


def rotate(x, frequency, amplitude):
    """x is [head, position, size]."""
    c, s = (each * amplitude for each in sincos(f32(range(x.shape[1]))[:, None] * frequency))
    a, b = np.split(x, 2, -1)
    return np.concatenate([fma(a, c, -(b * s)), fma(b, c, a * s)], -1)


def swiglu(g, u):
    return g * (1 / (1 + exp2(np.clip(g * -LOG2_E, -125, 125)))) * u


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


def forward(profile, config, tensors, tokens):
    """The logits that follow each token."""
    eps, size = config["rms_norm_eps"], config["head_dim"]
    frequency, amplitude = rotary(size, config["rope_parameters"])

    def linear(x, name, norm=None):
        staged = profile.round(x * tensors[f"{norm}.weight"] if norm else x)
        y = profile.dot(tensors[f"{name}.weight"], staged[:, None])
        y = y * inverse_rms(x, eps) if norm else y
        return y + tensors[f"{name}.bias"] if f"{name}.bias" in tensors else y

    def project(h, layer, name):
        x = linear(h, f"{layer}.self_attn.{name}_proj", f"{layer}.input_layernorm")
        x = x.reshape(len(h), -1, size).swapaxes(0, 1)
        if (gain := tensors.get(f"{layer}.self_attn.{name}_norm.weight")) is not None:
            x = x * inverse_rms(x, eps) * gain
        return x if name == "v" else rotate(x, frequency, amplitude)

    h = tensors["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        mixed = attend(profile, *(project(h, layer, name) for name in "qkv"))
        h = h + linear(mixed.swapaxes(0, 1).reshape(len(h), -1), f"{layer}.self_attn.o_proj")
        norm = f"{layer}.post_attention_layernorm"
        g, u = (linear(h, f"{layer}.mlp.{name}_proj", norm) for name in ("gate", "up"))
        h = h + linear(swiglu(g, u), f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(h, head, "model.norm")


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
