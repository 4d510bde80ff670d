"""keel pull, and Hugging Face names as MODEL, against a mock hub and huggingface_hub."""

import contextlib
import functools
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from filelock import FileLock
from mock_hub import NAME, MockHub, Reply, Request, etag, is_large
from program import file_size_limit

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
UNNEEDED = {"README.md": b"#", "pytorch_model.bin": b"1", "consolidated.safetensors": b"2"}
TOKEN = "hf_madeUpForTests"


def to_json(value) -> bytes:
    return json.dumps(value).encode()


@functools.cache
def model_files(sharded: bool = False, seed: int = 0) -> dict[str, bytes]:
    """A Llama of one layer, with a token for each byte."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], vocab_size=256, show_progress=False)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 128}
    files = {
        "config.json": to_json({"model_type": "llama", **sizes, **counts}),
        "generation_config.json": to_json({"temperature": 0.5}),
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"{{ messages[0].content }}!",
        "tokenizer.json": tokenizer.to_str().encode(),
    }
    shapes = {"lm_head": (256, 64), "model.embed_tokens": (256, 64), "model.norm": (64,)}
    shapes |= {f"model.layers.0.{x}_layernorm": (64,) for x in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{x}_proj": (64, 64) for x in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{x}_proj": (64, 64) for x in ("gate", "up", "down")}
    random = np.random.default_rng(seed)
    tensors = {f"{k}.weight": random.standard_normal(v, np.float32) for k, v in shapes.items()}
    if not sharded:
        return files | {WEIGHTS: safetensors.numpy.save(tensors)}
    places = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    files[INDEX] = to_json({"weight_map": places})
    for shard in SHARDS:
        files[shard] = safetensors.numpy.save(
            {k: v for k, v in tensors.items() if places[k] == shard}
        )
    return files


def without(files: dict[str, bytes], *names: str) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if name not in names}


def contents(folder: Path) -> dict[str, bytes]:
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def stamps(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class User:
    """Runs keel in a home folder of its own, with the mock as its only hub."""

    def __init__(self, program: Path, home: Path, hub: MockHub):
        self.program, self.home, self.hub = program, home, hub
        self.cache = home / ".cache/huggingface/hub"
        self.repository = self.cache / "models--acme--tiny"

    def start(
        self, *arguments, before_exec=None, stderr=subprocess.PIPE, **variables
    ) -> subprocess.Popen:
        return subprocess.Popen(
            [self.program, *arguments],
            env={"HOME": self.home, "HF_ENDPOINT": self.hub.front.url, **variables},
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            errors="replace",
            preexec_fn=before_exec,
        )

    def run(self, *arguments, status: int = 0, **variables) -> tuple[str, str]:
        process = self.start(*arguments, **variables)
        output, messages = process.communicate("hi", timeout=120)
        assert process.returncode == status, messages
        return output, messages

    def pull(self, name: str = NAME, **variables) -> Path:
        return self.home / self.run("pull", name, **variables)[0].removesuffix("\n")

    def refusal(self, name: str = NAME, command: str = "pull", **variables) -> str:
        output, messages = self.run(command, name, status=2, **variables)
        assert output == ""
        return messages.splitlines()[-1]

    def blob(self, file: str, suffix: str = "") -> Path:
        content = self.hub.commits[self.hub.refs["main"]][file]
        return self.repository / "blobs" / (etag(file, content) + suffix)

    def with_huggingface_hub(self, **options) -> Path:
        options |= {"cache_dir": self.cache, "endpoint": self.hub.front.url, "token": False}
        if "filename" in options:
            return Path(huggingface_hub.hf_hub_download(NAME, **options))
        return Path(huggingface_hub.snapshot_download(NAME, **options))


@pytest.fixture
def hub():
    with MockHub() as hub:
        hub.publish(model_files() | UNNEEDED)
        yield hub


@pytest.fixture
def user(build, tmp_path, hub, monkeypatch) -> User:
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return User(build / "keel", tmp_path.resolve(), hub)


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def change_replies(hub: MockHub, matches, times: int = 1000, headers=None, **changes) -> None:
    """Changes the replies to the first `times` requests that match."""
    left = iter(range(times))

    def tamper(request: Request, reply: Reply) -> None:
        if matches(request) and next(left, None) is not None:
            vars(reply).update(changes, headers=reply.headers | (headers or {}))

    hub.tamper = tamper


def is_listing(request: Request) -> bool:
    return request.is_listing


def downloading(file: str) -> Callable[[Request], bool]:
    return lambda request: request.downloads(file)


def ranges(hub: MockHub, file: str) -> list[str | None]:
    return [request.headers["Range"] for request in hub.downloads(file)]


def start_paused_pull(user: User, file: str, length: int = 10) -> subprocess.Popen:
    """Returns once the pull has written `length` bytes of `file` and is waiting for the rest."""
    change_replies(user.hub, downloading(file), times=1, pause_at=length)
    process = user.start("pull", NAME)
    partial = user.blob(file, ".incomplete")
    wait_until(lambda: partial.exists() and partial.stat().st_size == length)
    return process


# ---- Sharing the cache ----


@pytest.mark.parametrize("sharded", [False, True])
def test_pull_gets_exactly_the_needed_files(user, hub, sharded):
    commit = hub.publish(model_files(sharded) | UNNEEDED)
    output, progress = user.run("pull", NAME)
    assert output == f"{user.repository}/snapshots/{commit}\n"
    assert contents(Path(output.strip())) == model_files(sharded)
    assert len(hub.downloads()) == len(model_files(sharded))
    assert all(file in progress for file in model_files(sharded))


def test_cache_is_laid_out_as_huggingface_hub_does_it(user, hub):
    files = model_files(True) | {"additional_chat_templates/tool_use.jinja": b""}
    hub.publish(files)
    other = User(user.program, user.home / "other", hub)
    for file in files:
        other.with_huggingface_hub(filename=file)
    for file in [WEIGHTS, "special_tokens_map.json", "chat_template.json"]:
        with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
            other.with_huggingface_hub(filename=file)
    user.pull()

    def links(folder: Path) -> set[Path]:
        return {path.readlink() for path in folder.rglob("*") if path.is_symlink()}

    assert contents(user.repository) == contents(other.repository)
    assert links(user.repository) == links(other.repository)
    assert contents(user.cache / ".locks").keys() == contents(other.cache / ".locks").keys()
    assert huggingface_hub.scan_cache_dir(user.cache).warnings == []


def test_huggingface_hub_uses_what_keel_downloaded(user, hub):
    snapshot = user.pull()
    hub.forget_requests()
    assert user.with_huggingface_hub(local_files_only=True) == snapshot
    assert user.with_huggingface_hub(allow_patterns=list(model_files())) == snapshot
    assert hub.downloads() == []


def test_keel_uses_what_huggingface_hub_downloaded(user, hub):
    snapshot = user.with_huggingface_hub()
    hub.forget_requests()
    user.run("inspect", NAME)
    assert hub.front.connections == 0
    assert user.pull() == snapshot
    assert hub.downloads() == []


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer.json", SHARDS[1]])
def test_partial_snapshot_is_completed_at_its_own_commit(user, hub, file):
    hub.publish(model_files(True))
    snapshot = user.with_huggingface_hub(ignore_patterns=[file])
    assert f"{file} is missing in {snapshot}" in user.refusal(HF_HUB_OFFLINE="1")
    hub.publish(model_files(seed=1))
    hub.forget_requests()
    assert f"incomplete: {file} is missing" in user.run("inspect", NAME)[1]
    assert contents(snapshot) == model_files(True)
    assert len(hub.downloads()) == 1
    assert user.pull(HF_HUB_OFFLINE="1") == snapshot


def test_weights_alone_are_complete_only_if_the_model_has_no_tokenizer(user, hub):
    for file in ["config.json", WEIGHTS]:
        user.with_huggingface_hub(filename=file)
    assert "tokenizer.json is missing" in user.refusal(HF_HUB_OFFLINE="1")
    hub.publish(without(model_files(), "tokenizer.json"))
    assert user.pull() == user.pull(HF_HUB_OFFLINE="1")
    assert "has no tokenizer.json" in user.refusal(command="tokenize")


def test_hand_made_read_only_cache_needs_no_connection_and_no_write(user, hub):
    cache = user.home / "shared"
    repository = cache / "models--acme--tiny"
    unusable = dict.fromkeys(model_files(), b"")
    for folder in ["blobs", "refs"]:
        (repository / folder).mkdir(parents=True)
    for commit, files in {"a" * 40: model_files(), "b" * 40: unusable}.items():
        (repository / "snapshots" / commit).mkdir(parents=True)
        for file, content in without(files, "generation_config.json").items():
            blob = f"blobs/{etag(file, content)}"
            (repository / blob).write_bytes(content)
            (repository / "snapshots" / commit / file).symlink_to(f"../../{blob}")
    (repository / "refs/main").write_text("a" * 40 + "\n")
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    before = stamps(user.home)

    request = {"messages": [{"role": "user", "content": "abc"}], "max_tokens": 1}
    process = user.start("batch", NAME, "-", HF_HUB_CACHE=cache)
    output, messages = process.communicate(json.dumps(request))
    assert process.returncode == 0, messages
    assert json.loads(output)["usage"]["prompt_tokens"] == len("abc!")
    assert hub.front.connections == 0
    assert stamps(user.home) == before


def test_tokenize_leaves_the_weights(user, hub):
    tokenizer = tokenizers.Tokenizer.from_buffer(model_files()["tokenizer.json"])
    assert json.loads(user.run("tokenize", NAME)[0]) == tokenizer.encode("hi").ids
    assert hub.downloads(WEIGHTS) == []
    user.run("tokenize", NAME, HF_HUB_OFFLINE="1")
    assert "the weights are missing" in user.refusal(command="inspect", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    "variables",
    [
        {"XDG_CACHE_HOME": "xdg"},
        {"XDG_CACHE_HOME": "xdg", "HF_HOME": "~/my models"},
        {"HF_HOME": "a", "HUGGINGFACE_HUB_CACHE": "$HOME/b/"},
        {"HUGGINGFACE_HUB_CACHE": "b", "HF_HUB_CACHE": "~/${DISK}x/$UNSET/é", "DISK": "d"},
    ],
)
def test_cache_is_where_huggingface_hub_looks(user, variables):
    script = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE)"
    expected = subprocess.check_output(
        [sys.executable, "-c", script], env={"HOME": user.home, **variables}, text=True
    )
    assert user.pull(**variables).parents[2] == user.home / expected.strip()


# ---- Revisions ----


def test_only_pull_moves_to_a_newer_commit(user, hub):
    old = user.pull()
    new = hub.publish(model_files(seed=1))
    hub.forget_requests()
    user.run("inspect", NAME)
    assert hub.front.connections == 0
    assert user.pull().name == new
    assert len(hub.downloads()) == 1
    assert contents(old) == model_files()


def test_failed_update_leaves_the_old_commit_in_use(user, hub):
    old = user.pull()
    hub.publish(model_files(seed=1))
    change_replies(hub, downloading(WEIGHTS), status=302, body=b"", headers={"Location": WEIGHTS})
    assert "Maximum (10) redirects" in user.refusal()
    assert user.pull(HF_HUB_OFFLINE="1") == old


def test_branches_and_commits(user, hub):
    commit = hub.publish(model_files(seed=1), "refs/pr/7")
    assert "incomplete" not in user.run("inspect", f"{NAME}@{commit}")[1]
    assert user.pull(f"{NAME}@{commit}").name == commit
    assert not (user.repository / "refs").exists()
    snapshot = user.pull(f"{NAME}@refs/pr/7")
    assert user.with_huggingface_hub(revision="refs/pr/7", local_files_only=True) == snapshot
    assert "has no revision v9" in user.refusal(f"{NAME}@v9")


def test_renamed_repository(user):
    assert contents(user.pull("acme/renamed")) == model_files()


def test_without_a_network(user, hub, dead_url):
    assert "HF_HUB_OFFLINE forbids downloading" in user.refusal(HF_HUB_OFFLINE="True")
    assert hub.front.connections == 0
    assert "no such folder or cached model, and the request to 127.0.0.1" in user.refusal(
        HF_ENDPOINT=dead_url
    )
    assert not user.cache.exists()
    snapshot = user.pull(HF_HUB_OFFLINE="0")
    output, messages = user.run("pull", NAME, HF_ENDPOINT=dead_url)
    assert output == f"{snapshot}\n"
    assert "may not be the latest" in messages


# ---- Failures ----


def test_dropped_connections_resume_for_as_long_as_they_make_progress(user, hub):
    change_replies(hub, downloading(WEIGHTS), times=7, cut_at=1000)
    assert contents(user.pull()) == model_files()
    assert ranges(hub, WEIGHTS) == [None] + [f"bytes={n}000-" for n in range(1, 8)]


def test_a_status_line_is_erased_before_a_message(user, hub):
    # The first retry's pause makes a status line due, which the second's message then meets.
    change_replies(hub, downloading(WEIGHTS), times=2, cut_at=1000)
    screen, terminal = os.openpty()
    process = user.start("pull", NAME, stderr=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while chunk := reader.read(4096):
            shown += chunk
    process.communicate(timeout=120)
    assert process.returncode == 0
    assert b"/s\r\x1b[KRetrying" in shown
    assert b" 100% of " in shown.split(b"\r\n")[-2]


def test_stalled_connection_is_dropped_and_resumed(user, hub):
    change_replies(hub, downloading(WEIGHTS), times=1, pause_at=1)
    assert contents(user.pull(HF_HUB_DOWNLOAD_TIMEOUT="1")) == model_files()
    assert ranges(hub, WEIGHTS)[-1] == "bytes=1-"


@pytest.mark.parametrize("changes", [{"status": 429}, {"status": 502}, {"cut_at": 20}])
def test_listing_is_retried(user, hub, changes):
    change_replies(hub, is_listing, times=1, **changes)
    assert contents(user.pull()) == model_files()


@pytest.mark.slow
def test_retries_pause_as_asked_and_come_to_an_end(user, hub):
    change_replies(hub, downloading(WEIGHTS), status=503, headers={"Retry-After": "1"})
    messages = user.run("pull", NAME, status=2)[1]
    assert messages.count("Retrying in 1 s: 127.0.0.1 answered HTTP 503") == 5
    assert len(hub.downloads(WEIGHTS)) == 6


@pytest.mark.parametrize("file", list(model_files(True)))
def test_killed_pull_is_not_trusted_and_resumes(user, hub, file):
    hub.publish(model_files(True))
    commit = hub.refs["main"]
    process = start_paused_pull(user, file, length=1)
    process.kill()
    process.communicate()
    for name in [NAME, f"{NAME}@{commit}"]:
        assert "forbids downloading" in user.refusal(name, HF_HUB_OFFLINE="1")
    assert contents(user.pull()) == model_files(True)
    assert ranges(hub, "/" + file) == [None, "bytes=1-"]


def test_full_disk_is_not_trusted_and_resumes(user, hub):
    message = user.refusal(before_exec=file_size_limit(50_000))
    assert f"cannot write {user.blob(WEIGHTS, '.incomplete')}: File too large" in message
    assert "forbids downloading" in user.refusal(HF_HUB_OFFLINE="1")
    assert contents(user.pull()) == model_files()
    assert ranges(hub, WEIGHTS) == [None, "bytes=50000-"]


@pytest.mark.parametrize("fatal", [True, False], ids=["killed", "full"])
def test_pull_that_ends_in_any_file_is_not_trusted(user, hub, fatal):
    files = model_files(True)
    commit = hub.publish(files)
    for size in [0, len(files["config.json"]), len(files["tokenizer.json"]) - 1, 50_000]:
        status = -signal.SIGXFSZ if fatal else 2
        user.run("pull", NAME, status=status, before_exec=file_size_limit(size, fatal))
        for name in [NAME, f"{NAME}@{commit}"]:
            assert "forbids downloading" in user.refusal(name, HF_HUB_OFFLINE="1")
        assert contents(user.repository / "snapshots" / commit).items() < files.items()
    assert contents(user.pull()) == files


@pytest.mark.parametrize("leftover", ["damaged", "too long", "whole", "range ignored"])
def test_leftover_bytes_are_verified(user, hub, leftover):
    content = model_files()[WEIGHTS]
    old_bytes, expected_ranges = {
        "damaged": (b"\xff" * 9, ["bytes=9-", None]),
        "too long": (content + b"!", [None]),
        "whole": (content, []),
        "range ignored": (content[:9], ["bytes=9-"]),
    }[leftover]
    if leftover == "range ignored":
        change_replies(hub, downloading(WEIGHTS), status=200, body=content)
    user.blob(WEIGHTS).parent.mkdir(parents=True)
    user.blob(WEIGHTS, ".incomplete").write_bytes(old_bytes)
    assert contents(user.pull()) == model_files()
    assert ranges(hub, WEIGHTS) == expected_ranges


@pytest.mark.parametrize("file", ["tokenizer.json", WEIGHTS])
@pytest.mark.parametrize(("tail", "cause"), [(b"?", "arrived damaged"), (b"??", "more than")])
def test_wrong_content_is_refused(user, hub, file, tail, cause):
    change_replies(hub, downloading(file), body=model_files()[file][:-1] + tail)
    assert cause in user.refusal()
    assert not user.blob(file).exists()
    hub.tamper = lambda request, reply: None
    assert contents(user.pull()) == model_files()


def test_wrong_range_is_refused(user, hub):
    change_replies(hub, downloading(WEIGHTS), status=206, headers={"Content-Range": "bytes 5-9/10"})
    assert "the wrong part of model.safetensors" in user.refusal()


def test_pull_mends_a_lost_and_a_cut_blob(user):
    user.pull()
    user.blob("generation_config.json").unlink()
    assert "generation_config.json is missing" in user.refusal(HF_HUB_OFFLINE="1")
    os.truncate(user.blob(WEIGHTS), 100)
    assert contents(user.pull()) == model_files()


def test_two_pulls_at_once_download_each_file_once(user, hub):
    first = start_paused_pull(user, WEIGHTS)
    second = user.start("pull", NAME)
    assert any("Waiting for another process" in line for line in second.stderr)
    hub.resume.set()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(hub.downloads()) == len(model_files())
    assert contents(user.pull(HF_HUB_OFFLINE="1")) == model_files()


def test_pull_waits_for_huggingface_hubs_lock(user, hub):
    with FileLock(user.cache / ".locks" / user.repository.name / user.blob(WEIGHTS, ".lock").name):
        process = user.start("pull", NAME)
        assert any("Waiting for another process" in line for line in process.stderr)
        user.blob(WEIGHTS).write_bytes(model_files()[WEIGHTS])
    assert contents(Path(process.communicate()[0].strip())) == model_files()
    assert hub.downloads(WEIGHTS) == []


# ---- Tokens, certificates and proxies ----


def test_gated_model(user, hub):
    hub.gate_token = TOKEN
    assert "gated" in user.refusal()
    assert "set HF_TOKEN" in user.refusal(HF_TOKEN=TOKEN, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert "the account that your token belongs to" in user.refusal(HF_TOKEN="hf_other")
    assert contents(user.pull(HF_TOKEN=TOKEN)) == model_files()


def test_token_stays_with_the_hub(user, hub):
    user.pull(HF_TOKEN=TOKEN)
    assert {r.headers["Authorization"] for r in hub.front.requests} == {f"Bearer {TOKEN}"}
    assert [r.headers["Authorization"] for r in hub.storage.requests] == [None]


@pytest.mark.parametrize("text", [TOKEN, f"{TOKEN}\n", f"\ufeff {TOKEN} \r\n\r\n"])
def test_token_file(user, hub, text):
    hub.gate_token = TOKEN
    user.cache.parent.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(text.encode())
    assert contents(user.pull()) == model_files()
    assert "gated" in user.refusal(HF_TOKEN="hf_other")
    assert "gated" in user.refusal(HF_TOKEN_PATH="elsewhere")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_TOKEN", f"{TOKEN}\r\nX-Other: 1"),
        ("HF_ENDPOINT", "a mirror"),
        ("HF_ENDPOINT", "http://a mirror"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "5m"),
    ],
)
def test_bad_setting_is_named(user, variable, value):
    message = user.refusal(**{variable: value})
    assert variable in message
    assert TOKEN not in message


def test_certificates_are_checked(user, hub):
    certificate, key = user.home / "certificate.pem", user.home / "key.pem"
    command = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=mock"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as user.hub:
        user.hub.publish(model_files())
        assert "certificate" in user.refusal()
        for variable in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"]:
            assert contents(user.pull(**{variable: certificate})) == model_files()
        change_replies(user.hub, is_listing, status=307, headers={"Location": hub.front.url})
        assert 'Protocol "http"' in user.refusal(HF_HOME="empty", SSL_CERT_FILE=certificate)
    assert hub.front.connections == 0


def test_proxy(user, hub, dead_url):
    proxied = {"HF_ENDPOINT": dead_url, "http_proxy": hub.front.url}
    hub.front.route = lambda request: Reply(403, {"X-Error-Message": "the proxy says \x1b[no"})
    assert "HTTP 403 for revision main: the proxy says ?[no" in user.refusal(**proxied)
    assert "for revision main failed" in user.refusal(**proxied, no_proxy="127.0.0.1")


# ---- Bad names and repositories ----


def test_existing_path_wins_over_a_name(user, hub):
    (user.home / NAME).mkdir(parents=True)
    assert user.run("pull", NAME)[0] == NAME + "\n"
    assert hub.front.connections == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[
            (path, f"{path}: no such file or folder")
            for path in ["", "tiny", "./a/b", "../b", "/a/b", "a/b/", "a/b/c", "a/b c", "a--b/c"]
        ],
        ("a/" + "b" * 97, "no such file or folder"),
        ("a/" + "b" * 5000, "File name too long"),
        *[(f"{NAME}:{q}", "must be a quantization") for q in ["", "../x.gguf", "x" * 201, "a@b:c"]],
        *[(f"{NAME}@{r}", "must be a branch") for r in ["", "../../x", "/x", "a//b", "x" * 201]],
    ],
    ids=lambda value: value[:30],
)
def test_bad_name_is_refused_without_a_connection(user, hub, name, cause):
    assert cause in user.refusal(name)
    assert hub.front.connections == 0
    assert list(user.home.iterdir()) == []


def test_a_mistyped_gguf_file_is_not_looked_up(user, hub):
    (user.home / "models").mkdir()
    assert user.refusal("models/tyni.gguf").endswith("models/tyni.gguf: no such file")
    assert hub.front.connections == 0


def test_missing_model_may_be_a_mistyped_folder(user, hub):
    message = user.refusal("models/tyni")
    assert "models/tyni: no such folder or cached model, and 127.0.0.1 has no such" in message
    reason = {"X-Error-Message": "Invalid credentials in Authorization header"}
    change_replies(hub, is_listing, status=401, headers=reason)
    assert "rejected your access token" in user.refusal(HF_TOKEN=TOKEN)
    assert list(user.home.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["config.json"], "has no safetensors weights"),
        (["config.json", "pytorch_model.bin"], "PyTorch .bin files are not supported"),
        (["tiny-Q4_K_M.gguf"], "add a colon and one of these to its name: Q4_K_M"),
        (["adapter_config.json", "adapter_model.safetensors"], "an adapter"),
        ([WEIGHTS], "has no config.json"),
    ],
)
def test_unusable_repository_is_refused_before_any_download(user, hub, files, cause):
    hub.publish(dict.fromkeys(files, b"{}"))
    assert cause in user.refusal()
    assert list(user.home.iterdir()) == []


@pytest.mark.parametrize(
    "shard", ["../../../../x.safetensors", "a/../../x.safetensors", "/x.safetensors", "", 7]
)
def test_shard_names_cannot_leave_the_snapshot(user, hub, shard):
    index = to_json({"weight_map": {"a": SHARDS[0], "b": shard}})
    hub.publish(model_files(True) | {INDEX: index, str(shard): b"x"})
    assert "puts b in no file of the repository" in user.refusal()
    assert not any(is_large(request.path) for request in hub.front.requests)


@pytest.mark.parametrize(
    ("index", "cause"),
    [(b"{", "line 1"), (b"{}", "no weight_map"), (b'{"weight_map": {"a": "b"}}', "names b")],
)
def test_bad_index(user, hub, index, cause):
    hub.publish(model_files(True) | {INDEX: index})
    assert cause in user.refusal()


@pytest.mark.parametrize(
    "listing",
    [
        to_json({"sha": "../../../" + "a" * 31, "siblings": [{"rfilename": WEIGHTS}]}),
        to_json({"sha": "a" * 40}),
        b"<html>Sign in to this network</html>",
        b"",
    ],
)
def test_bad_listing(user, hub, listing):
    change_replies(hub, is_listing, body=listing)
    assert "did not answer with a commit" in user.refusal()
    assert list(user.home.iterdir()) == []


def test_pinned_commit_cannot_be_swapped(user, hub):
    hub.refs["c" * 40] = hub.refs["main"]
    assert "the server offered" in user.refusal(f"{NAME}@{'c' * 40}")


@pytest.mark.parametrize(
    ("header", "value", "cause"),
    [
        ("X-Linked-Etag", f'"../../../{"a" * 55}"', "no hash"),
        ("X-Linked-Etag", f'"{"a" * 65}"', "no hash"),
        ("X-Linked-Size", "-1", "no size"),
        ("X-Linked-Size", "large", "no size"),
    ],
)
def test_bad_description(user, hub, header, value, cause):
    change_replies(hub, lambda request: request.describes(WEIGHTS), headers={header: value})
    assert cause in user.refusal()
    assert hub.downloads(WEIGHTS) == []


@pytest.mark.slow
def test_real_model_equals_huggingface_hubs_copy(build, smollm2, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    output = subprocess.check_output(
        [build / "keel", "pull", name], env=os.environ | {"HF_HUB_CACHE": tmp_path}, text=True
    )
    assert (
        contents(Path(output.strip())).items()
        >= {
            file: (smollm2 / file).read_bytes()
            for file in ["config.json", "tokenizer.json", WEIGHTS]
        }.items()
    )
