"""Usage, and keel run, tokenize, inspect and bench."""

import json
import os
import pty
import re
import select
import shutil
import time

import pytest
from program import CONTEXT, TEMPLATE, TIMEOUT, VOCABULARY, keel, write_scripted_model
from safetensors.numpy import load_file
from tokenizers import Tokenizer

COMMANDS = ["run", "batch", "tokenize", "bench", "inspect", "pull"]
GREEDY = "--temperature=0"
MODEL_FILES = [
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


def test_help_and_version(build):
    overview = keel(build, "--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        text = keel(build, command, "--help").stdout
        assert text.startswith(f"Usage: keel {command} MODEL")
        assert text == keel(build, "help", command).stdout
    assert re.fullmatch(r"keel \d+\.\d+\.\d+\n", keel(build, "--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Usage: keel COMMAND"),
        ("bacth", "did you mean 'batch'?"),
        ("run", "MODEL is missing"),
        ("batch MODEL", "FILE is missing"),
        ("run MODEL two words", "needs quotes"),
        ("run MODEL --temprature 0", "did you mean --temperature?"),
        ("run MODEL --temp=0", "did you mean --temperature?"),
        ("run MODEL --seed", "--seed needs a value"),
        ("run MODEL --seed 18446744073709551616", "--seed must be"),
        ("run MODEL --raw=1", "--raw takes no value"),
        ("run MODEL --top-p 1.5", "--top-p must be"),
        ("run MODEL --temperature nan", "--temperature must be"),
        ("run MODEL --threads 2x", "--threads must be"),
        ("run MODEL --top-k -2", "--top-k must be"),
        ("run MODEL --max-model-len K", "--max-model-len must be"),
        ("run MODEL --max-model-len 4194305K", "--max-model-len must be"),
        ("run MODEL --raw --system s", "--system"),
        ("run MODEL hi --numerics abacus", "abacus"),
        ("run MODEL hi --max-model-len 200 --num-blocks 1", "--num-blocks"),
        ("run MODEL hi --max-model-len 4", "--max-model-len"),
        ("run MODEL", "standard input is empty"),
        ("inspect /no/such/model", "/no/such/model"),
        ("bench MODEL --concurrency 1,,2", "--concurrency must be"),
        ("bench MODEL", "--max-model-len of at least 640"),
    ],
)
def test_bad_usage(build, scripted, arguments, message):
    words = [scripted if word == "MODEL" else word for word in arguments.split()]
    result = keel(build, *words, status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_prompt_that_starts_with_a_dash_gets_advice(build, scripted):
    assert "put -- before" in keel(build, "run", scripted, "-5 plus 3?", status=2).stderr


def test_flag_values_as_vllm_spells_them(build, tmp_path):
    model = write_scripted_model(tmp_path, do_sample=True, top_k=1)
    for text, length in [("2k", 2000), ("2K", 2048)]:
        facts = json.loads(keel(build, "inspect", model, "--json", "--max-model-len", text).stdout)
        assert facts["max_model_len"] == length
    arguments = ["run", model, "q", "--raw", "--temperature=9", "--max-tokens=20", "--seed=1"]
    off = keel(build, *arguments, "--top-k", -1).stdout
    assert keel(build, *arguments, "--top-k", 0).stdout == off != keel(build, *arguments).stdout


@pytest.mark.parametrize("name", MODEL_FILES)
def test_a_cut_file_stops_start_up(build, scripted, tmp_path, name):
    model = shutil.copytree(scripted, tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (model / name).write_bytes((model / name).read_bytes()[:-9])
    for command, *rest in [["run", "hi"], ["batch", "-"], ["inspect"], ["serve", "--port=0"]]:
        assert name in keel(build, command, model, *rest, status=2).stderr


def tokens_in(text):
    return int(re.search(r"(\d+) tokens in", text)[1])


def test_run(build, scripted):
    plain = keel(build, "run", scripted, "hi", GREEDY, "--device=cpu", "--max_num_seqs", 1)
    assert plain.stdout == "Hello there\n"
    summary = r"keel: cpu \(.+\), numerics portable v\d+, seed \d+: \d+ tokens in, 3 out at .+/s\n"
    opening = f"keel: {scripted}: llama, context {CONTEXT}, rotary plain, theta 10000\n"
    assert re.fullmatch(re.escape(opening) + summary, plain.stderr)
    piped = keel(build, "run", scripted, GREEDY, stdin="\ufeffhi\r\n")
    assert (piped.stdout, tokens_in(piped.stderr)) == (plain.stdout, tokens_in(plain.stderr))
    briefed = keel(build, "run", scripted, GREEDY, "--system", "abc", "--", "-i")
    assert tokens_in(briefed.stderr) == tokens_in(plain.stderr) + len("[ system abc]")
    assert keel(build, "run", scripted, "--raw", "a", GREEDY).stdout == "go END!x\n"


def test_run_reports_the_seed_that_replays_it(build, scripted):
    arguments = ["run", scripted, "q", "--raw", "--temperature=9", "--max-tokens=20"]
    first = keel(build, *arguments)
    seed = re.search(r"seed (\d+)", first.stderr)[1]
    assert keel(build, *arguments, "--seed", seed).stdout == first.stdout


def test_run_says_what_cut_a_reply(build, scripted):
    arguments = ["run", scripted, "z", "--raw", GREEDY]
    assert "--max-tokens 2" in keel(build, *arguments, "--max-tokens=2").stderr
    assert "context of 16 tokens is full" in keel(build, *arguments, "--max-model-len=16").stderr


def test_model_text_cannot_drive_the_terminal(build, scripted):
    assert keel(build, "run", scripted, "e", "--raw", GREEDY).stdout == "\\x1b[2J\\x9b\\x0d\\x07\n"
    line = keel(build, "batch", scripted, "-", GREEDY, stdin='{"prompt": "e"}').stdout
    assert line[:-1].isprintable()
    assert json.loads(line)["choices"][0]["text"] == "\x1b[2J\x9b\r\x07"


def test_run_says_what_a_model_lacks(build, tmp_path):
    model = write_scripted_model(tmp_path)
    (model / "tokenizer_config.json").write_text("{}")
    assert "--raw" in keel(build, "run", model, "hi", status=2).stderr
    assert "choices" in keel(build, "batch", model, "-", stdin='{"prompt": "a"}').stdout
    model = write_scripted_model(tmp_path / "ids", tokenizer=False)
    assert "no tokenizer" in keel(build, "run", model, "hi", status=2).stderr


def converse(build, arguments, steps):
    """Runs keel on a terminal. Each step types keys and gives what is shown up to its pattern.

    A step with no pattern lets keel run on for a moment.
    """
    process, terminal = pty.fork()
    if not process:
        os.execv(build / "keel", ["keel", *map(str, arguments)])
    shown = []
    with os.fdopen(terminal, "r+b", buffering=0) as screen:
        for keys, pattern in steps:
            screen.write(keys.encode())
            if not pattern:
                time.sleep(0.2)
            text = b""
            while not re.search(pattern.encode(), text, re.DOTALL):
                assert select.select([screen], [], [], TIMEOUT)[0], text
                text += screen.read(4096)
            shown.append(text.decode())
        screen.write(b"/exit\n")
        assert os.waitpid(process, 0)[1] == 0
    return shown


REPLIED, PROMPTED = "tokens in.*>>> ", "\n.*>>> "


@pytest.mark.filterwarnings("ignore:.*use of forkpty")
def test_a_conversation(build, scripted):
    steps = [
        ("", ">>> "),
        ("hi\n", REPLIED),
        ("hi\n", REPLIED),
        ("/clear\n", PROMPTED),
        ("q" * CONTEXT + "\n", "the context holds.*>>> "),
        ("hé\\\n", r"\.\.\. "),
        ("i\n", REPLIED),
    ]
    _, first, second, _, _, _, fresh = converse(build, ["run", scripted, GREEDY], steps)
    assert "Hello there" in first
    assert tokens_in(second) > 2 * tokens_in(first)
    assert tokens_in(fresh) == tokens_in(first) + len("é\n".encode())


@pytest.mark.filterwarnings("ignore:.*use of forkpty")
@pytest.mark.parametrize("before", [[], [("\x13", "")]], ids=["flowing", "held_by_ctrl_s"])
def test_ctrl_c_stops_only_the_reply(build, tmp_path, before):
    model = write_scripted_model(tmp_path)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "max_position_embeddings": 100_000}))
    steps = [("", ">>> "), ("z\n", "zzz"), *before, ("\x03", REPLIED), ("a\n", REPLIED)]
    *_, stopped, following = converse(build, ["run", model, "--raw", GREEDY], steps)
    assert "was cut" not in stopped
    assert "go END!x" in following


@pytest.mark.filterwarnings("ignore:.*use of forkpty")
def test_ctrl_c_at_the_prompt_starts_the_line_over(build, scripted):
    typed = [("hi\n", REPLIED), ("/clear\n", PROMPTED), ("unwanted", "unwanted"), ("", "")]
    steps = [("", ">>> "), *typed, ("\x03", PROMPTED), ("hi\n", REPLIED)]
    _, first, *_, second = converse(build, ["run", scripted, GREEDY], steps)
    assert tokens_in(second) == tokens_in(first)


def test_tokenize(build, scripted, tmp_path):
    shutil.copy(scripted / "tokenizer.json", tmp_path)
    tokenizer = Tokenizer.from_file(str(scripted / "tokenizer.json"))
    for text in ["", "one</s> two\r\n", "a\0🦊", "\ufeffa", "ab " * 30_000]:
        result = keel(build, "tokenize", tmp_path, stdin=text)
        assert json.loads(result.stdout) == tokenizer.encode(text, add_special_tokens=False).ids
        assert ("byte order mark" in result.stderr) == text.startswith("\ufeff")
    wrapped = keel(build, "tokenize", tmp_path, "--add-special-tokens", stdin="a")
    assert json.loads(wrapped.stdout) == tokenizer.encode("a").ids
    mistaken = keel(build, "tokenize", tmp_path / "tokenizer.json", status=2)
    assert "give the folder" in mistaken.stderr
    for encoding, cause in [("utf-16", "UTF-16"), ("cp1252", "UTF-8")]:
        refused = keel(build, "tokenize", tmp_path, stdin="café".encode(encoding), status=2)
        assert cause in refused.stderr


def test_inspect(build, tmp_path):
    model = write_scripted_model(tmp_path, do_sample=True, top_p=0.8)
    weights = load_file(model / "model.safetensors").values()
    facts = json.loads(keel(build, "inspect", model, "--json", "--max-model-len", 100).stdout)
    count = sum(each.size for each in weights)
    total = {"type": "F32", "tensors": len(weights), "parameters": count, "bytes": 4 * count}
    assert facts["types"] == [total]
    assert (facts["parameters"], facts["weight_bytes"]) == (count, 4 * count)
    assert (facts["vocabulary_size"], facts["context_length"]) == (VOCABULARY, CONTEXT)
    assert facts["kv_bytes"] == 100 * 2 * facts["head_size"] * 2  # keys and values in 16 bits
    assert (facts["eos_tokens"], facts["sampling"]["top_p"]) == ([5, 6], 0.8)
    assert facts["rotary"] in keel(build, "inspect", model).stdout


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
def test_the_rotary_settings_are_logged(build, tmp_path, section):
    model = write_scripted_model(tmp_path)
    config = json.loads((model / "config.json").read_text())
    config[section] = {"rope_type": "linear", "factor": 3.5}
    (config if section == "rope_scaling" else config[section])["rope_theta"] = 500000
    (model / "config.json").write_text(json.dumps(config))
    opening = keel(build, "batch", model, "-").stderr.splitlines()[0]
    assert all(part in opening for part in ["linear", "3.5", "500000"])


def test_warnings_reach_the_user(build, tmp_path):
    model = write_scripted_model(tmp_path)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    (warning,) = json.loads(keel(build, "inspect", model, "--json").stdout)["warnings"]
    assert warning in keel(build, "inspect", model).stdout
    assert warning in keel(build, "batch", model, "-").stderr


def test_bench(build, tmp_path):
    model = write_scripted_model(tmp_path, tokenizer=False)
    arguments = ["bench", model, "--input-len=20", "--output-len=1,5", "--concurrency=1,3"]
    report = json.loads(keel(build, *arguments, "--device=cpu", "--json").stdout)
    assert (report["device"], report["numerics"], report["repeats"]) == ("cpu", "portable", 3)
    shapes = [(each["output_len"], each["concurrency"]) for each in report["results"]]
    assert shapes == [(1, 1), (1, 3), (5, 1), (5, 3)]
    weights = load_file(model / "model.safetensors")
    read = sum(each.nbytes for name, each in weights.items() if "embed" not in name)
    for result in report["results"]:
        assert result["prefill_tokens_per_second"] > 0
        assert result["time_to_first_token_ms"] > 0
        assert (result["decode_tokens_per_second"] is None) == (result["output_len"] == 1)
        assert (result["decode_percent_of_bandwidth"] is None) == (result["output_len"] == 1)
        assert result["prefill_percent_of_peak"] > 0
    for result in report["results"][2:]:
        steps = result["decode_tokens_per_second"] / result["concurrency"]
        kv = result["concurrency"] * 22.5 * 128
        assert result["decode_gb_per_second"] == pytest.approx(steps * (read + kv) / 1e9)
    assert len(keel(build, *arguments, "--repeats=1").stdout.splitlines()) == 3 + len(shapes)
