"""org/name:QUANTIZATION, against a mock hub and huggingface_hub."""

import huggingface_hub
import pytest
from mock_hub import NAME, MockHub
from test_hub import User, contents, stamps

PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
OTHERS = [
    "tiny-Q4_K_M.gguf",
    "tiny.q4_k.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-BF16.gguf",
    "tiny-IQ4_XS-imat.gguf",
    "mmproj-F16.gguf",
    *(f"{draft}-tiny-Q4_K_M.gguf" for draft in ["mtp", "eagle3", "dflash", "dspark"]),
    "tiny-7b-Q2_K.gguf",
    "tiny-13b-Q2_K.gguf",
    "tiny-Q6_K-00001-of-00002.gguf",
    "tiny-q5_0-00001-of-00001.gguf",
    "tiny-q5_0.gguf",
    "../tiny-Q3_K.gguf",
    "tiny-UD-Q4_K_XL.gguf",
]


@pytest.fixture(scope="module")
def files(shelf, llama_cpp, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("split") / "m"
    parts = llama_cpp.split(shelf.tiny_gguf("qwen3", "Q8_0"), prefix, "--split-max-tensors", 16)
    split = {name: part.read_bytes() for name, part in zip(PARTS, parts, strict=True)}
    return split | {name: name.encode() for name in OTHERS}


@pytest.fixture
def user(build, tmp_path, files, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with MockHub() as hub:
        hub.publish(files)
        yield User(build / "keel", tmp_path.resolve(), hub)


def cached(user):
    return set(contents(next((user.repository / "snapshots").iterdir())))


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        (":Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        (":q4_k_m@main", ["tiny-Q4_K_M.gguf"]),
        ("@main:Q4_K", ["tiny.q4_k.gguf"]),
        (":UD-Q4_K_M", ["tiny-UD-Q4_K_M.gguf"]),
        (":IQ4_XS", ["tiny-IQ4_XS-imat.gguf"]),
        (":Q5_0", ["tiny-q5_0.gguf"]),
        (":tiny-7b-Q2_K.gguf", ["tiny-7b-Q2_K.gguf"]),
        (":Q8_0", PARTS),
        (":tiny-Q8_0-00002-of-00002.gguf", PARTS),
    ],
)
def test_only_the_named_quantization_is_downloaded(user, files, suffix, expected):
    assert user.pull(NAME + suffix).read_bytes() == files[expected[0]]
    assert cached(user) == set(expected)


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        ("", "add a colon and one of these to its name: Q8_0, Q4_K_M, q4_k, UD-Q4_K_M, BF16"),
        (":F16", "no GGUF file for F16, only for Q8_0, Q4_K_M"),
        (":Q3_K", "no GGUF file for Q3_K"),
        (":Q2_K", "several models in Q2_K, such as tiny-7b-Q2_K.gguf and tiny-13b-Q2_K.gguf"),
        (":Q6_K", "lacks tiny-Q6_K-00002-of-00002.gguf"),
    ],
)
def test_an_unclear_name_downloads_nothing(user, suffix, cause):
    assert cause in user.refusal(NAME + suffix)
    assert list(user.home.iterdir()) == []


def test_ud_may_be_left_out_only_where_the_repository_has_no_plain_file(user):
    dynamic = user.pull(f"{NAME}:Q4_K_XL")
    assert dynamic.name == "tiny-UD-Q4_K_XL.gguf"
    assert user.pull(f"{NAME}:Q4_K_XL", HF_HUB_OFFLINE="1") == dynamic
    user.pull(f"{NAME}:UD-Q4_K_M")
    assert "no GGUF file for Q4_K_M" in user.refusal(f"{NAME}:Q4_K_M", HF_HUB_OFFLINE="1")
    assert user.pull(f"{NAME}:Q4_K_M").name == "tiny-Q4_K_M.gguf"


def test_the_tokenizer_needs_one_part_and_the_model_fetches_the_rest(user):
    user.run("tokenize", f"{NAME}:Q8_0")
    assert cached(user) == {PARTS[0]}
    assert f"{PARTS[1]} is missing" in user.refusal(f"{NAME}:Q8_0", "inspect", HF_HUB_OFFLINE="1")
    assert "Q8_0" in user.run("inspect", f"{NAME}:Q8_0")[0]
    assert cached(user) == set(PARTS)


def test_what_huggingface_hub_fetched_runs_with_no_connection(user):
    for part in PARTS:
        user.with_huggingface_hub(filename=part)
    before = stamps(user.home)
    user.hub.forget_requests()
    user.run("run", f"{NAME}:q8_0", "Hi", "--max-tokens=2")
    message = user.refusal(f"{NAME}:BF16", "inspect", HF_HUB_OFFLINE="1")
    assert "the cache has no GGUF file for BF16, only for Q8_0" in message
    assert user.hub.front.connections == 0
    assert stamps(user.home) == before
