"""Files and values as people save them give the clean one's result, or a message with the cause."""

import codecs
import json
import re
import shutil
from pathlib import Path

import pytest
from gate_files import check, load_weights, record, write_checkpoint
from program import batch, keel, user

SAMPLES = Path(__file__).parents[1] / "formats" / "v1"
TOKENS = '{"prompt": [1, 2], "token_ids": [3]}\n{"prompt": [1], "token_ids": [5]}\n'


def as_notepad_saves(text):
    return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()


def test_a_models_files(build, scripted, tmp_path):
    request = {"messages": user("é"), "seed": 1, "max_tokens": 4, "return_token_ids": True}
    clean = shutil.copytree(scripted, tmp_path / "clean")
    (clean / "chat_template.jinja").write_text("{{ bos_token }}\n{{ messages[0].content }}\n\n")
    saved = shutil.copytree(clean, tmp_path / "saved")
    for path in saved.glob("*.json"):
        path.write_bytes(as_notepad_saves(json.dumps(json.loads(path.read_text()), indent=1)))
    template = saved / "chat_template.jinja"
    template.write_bytes(as_notepad_saves(template.read_text()))
    (expected,), (actual,) = (batch(build, model, [request]) for model in (clean, saved))
    for key in ["prompt_token_ids", "choices", "system_fingerprint"]:
        assert actual[key] == expected[key]

    for path in [template, saved / "tokenizer.json", saved / "config.json"]:
        path.write_text(path.read_text("utf-8-sig"), "utf-16")
        assert re.search(f"{path.name}: .*UTF-8", keel(build, "run", saved, "a", status=2).stderr)


def test_the_gate_takes_a_saved_index(build, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    record(build, model, tmp_path / "anchor.json")
    index = {"weight_map": dict.fromkeys(load_weights(model), "model.safetensors")}
    (model / "model.safetensors.index.json").write_bytes(as_notepad_saves(json.dumps(index)))
    check(build, model, tmp_path / "anchor.json", "pass")


def test_only_a_raw_prompt_keeps_its_line_ends(build, scripted):
    def tokens_in(text, *flags):
        result = keel(build, "run", scripted, "--max-tokens=1", *flags, stdin=text)
        return int(re.search(r"(\d+) tokens in", result.stderr)[1])

    clean = tokens_in("a\n\nb")
    assert [tokens_in(text) for text in ["\ufeffa\r\n\r\nb\r\n", "a\r\rb\r"]] == [clean, clean]
    assert tokens_in("a\r\nb", "--raw") == tokens_in("a\nb", "--raw") + 1


def test_a_schema_as_a_files_text(build, scripted):
    schema = json.dumps({"enum": ["ok"]}, indent=1)
    texts = [as_notepad_saves(schema).decode(), schema.replace('"ok"', '"ok",')]
    requests = [{"prompt": "a", "guided_json": text, "temperature": 0} for text in texts]
    saved, mistyped = batch(build, scripted, requests, status=1)
    assert json.loads(saved["choices"][0]["text"]) == "ok"
    assert "line 4 of its text" in mistyped["error"]["message"]


def test_a_body_from_a_file(build, attentive):
    from serving import serve  # importing the official client takes a second

    text = json.dumps({"prompt": "é", "seed": 1}, indent=1, ensure_ascii=False)
    with serve(build, attentive, "--max-model-len=64") as server:
        clean, saved, wide = (
            server.request("POST", "/v1/completions", body)
            for body in [text.encode(), as_notepad_saves(text), text.encode("utf-16")]
        )
    assert saved.json()["choices"] == clean.json()["choices"]
    assert "not UTF-8" in wide.error(400).message


def test_an_api_key_from_a_file(build, attentive, monkeypatch):
    from serving import serve  # importing the official client takes a second

    monkeypatch.setenv("KEEL_API_KEY", "\ufeffsesame\r")
    flags = ["--num-prompts=1", "--input-len=2", "--output-len=2"]
    with serve(build, attentive, environment={"KEEL_API_KEY": "\ufeff sesame\r\n"}) as server:
        with server.client("sesame") as client:
            assert client.models.list().data
        assert server.request("GET", "/v1/models").status == 401
        keel(build, "bench", "--url", server.url, *flags)


@pytest.mark.parametrize("name", ["anchor.json", "trace.json", "receipt.json"])
def test_keels_own_files(build, tmp_path, name):
    document = json.loads((SAMPLES / name).read_text())
    (tmp_path / name).write_bytes(as_notepad_saves(json.dumps(document, indent=4, sort_keys=True)))
    keel(build, "diff", SAMPLES / name, tmp_path / name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TOKENS.replace("\n", "\r"), "not CR"),
        (json.dumps(json.loads(TOKENS.splitlines()[0]), indent=2), "pretty-printed"),
        (json.dumps([json.loads(line) for line in TOKENS.splitlines()], indent=2), "JSON array"),
        (TOKENS[:-4], "cut short at line 2"),
    ],
)
def test_tokens_that_are_not_json_lines(build, tmp_path, text, cause):
    (tmp_path / "tokens").write_bytes(text.encode())
    assert cause in keel(build, "diff", *[tmp_path / "tokens"] * 2, status=2).stderr


@pytest.mark.parametrize("sort_keys", [False, True])
def test_an_anchor_is_known_to_be_cut_short_wherever_it_is_cut(build, tmp_path, sort_keys):
    whole = json.dumps(json.loads((SAMPLES / "anchor.json").read_text()), sort_keys=sort_keys)
    for length in [1, 5, 20, 30, len(whole) // 3, len(whole) - 1]:
        (tmp_path / "anchor").write_text(whole[:length])
        result = keel(build, "gate", "check", SAMPLES / "model", tmp_path / "anchor", status=2)
        assert ("anchor is cut short" in result.stderr, result.stdout) == (True, ""), result.stderr
