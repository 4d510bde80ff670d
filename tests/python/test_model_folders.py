"""A damaged model stops the program at start-up, with exit 2, the file and the cause."""

import json
import subprocess

import pytest

REQUEST = json.dumps({"prompt": [1, 2, 3], "max_tokens": 1})


@pytest.fixture
def folder(smollm2, tmp_path):
    """SmolLM2 as a folder of links, any of which a test may replace."""
    for file in smollm2.iterdir():
        (tmp_path / file.name).symlink_to(file.resolve())
    return tmp_path


def replace(path, edit):
    with path.open("rb") as file:
        start = file.read(4 << 20)
    path.unlink()
    if edit:
        path.write_bytes(edit(start))


def setting(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


def with_another_word(text):
    tokenizer = json.loads(text)
    tokenizer["model"]["vocab"]["keelhaul"] = 49152
    return json.dumps(tokenizer).encode()


DAMAGE = [
    ("config.json", None, "No such file"),
    ("config.json", lambda text: text[:-20], "JSON"),
    ("config.json", setting(model_type="gemma3"), "SmolLM2-135M-Instruct"),
    ("config.json", setting(rope_scaling={"rope_type": "nonesuch"}), "nonesuch"),
    ("config.json", setting(hidden_size=288), "embed_tokens.weight has shape [49152, 576]"),
    ("config.json", setting(tie_word_embeddings=False), "lm_head.weight is missing"),
    ("generation_config.json", setting(top_p=7), "top_p"),
    ("model.safetensors", None, "missing"),
    ("model.safetensors", lambda start: start, "cut short"),
    ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ("tokenizer.json", lambda text: text[:-20], "JSON"),
    ("tokenizer.json", with_another_word, "vocab_size"),
]


def run(build, *arguments):
    command = [build / "keel", *arguments]
    return subprocess.run(command, input=REQUEST, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "edit", "cause"), DAMAGE)
def test_damage_stops_start_up(build, folder, name, edit, cause):
    replace(folder / name, edit)
    for result in run(build, "batch", folder, "-"), run(build, "run", folder, "Hi"):
        assert (result.returncode, result.stdout) == (2, "")
        assert name in result.stderr
        assert cause in result.stderr


def test_a_control_token_past_the_vocabulary_fails_only_prompts_that_hold_it(build, folder):
    def with_padding(text):
        tokenizer = json.loads(text)
        padding = tokenizer["added_tokens"][0] | {"id": 49152, "content": "<pad>"}
        tokenizer["added_tokens"].append(padding)
        return json.dumps(tokenizer).encode()

    replace(folder / "tokenizer.json", with_padding)
    requests = folder / "requests.jsonl"
    lines = (json.dumps({"prompt": prompt, "max_tokens": 1}) for prompt in ("a", "a<pad>"))
    requests.write_text("\n".join(lines))
    result = run(build, "batch", folder, requests)
    plain, padded = map(json.loads, result.stdout.splitlines())
    assert result.returncode == 1
    assert plain["usage"]["completion_tokens"] == 1
    assert "49152" in padded["error"]["message"]
