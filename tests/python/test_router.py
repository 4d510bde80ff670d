"""Three replicas behind vllm-router, all on loopback, and what routers and gateways read."""

import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Semaphore

import pytest
from agent_models import READ, AgentModel, chat_tools
from program import ID, TIMEOUT, user
from serving import ENDLESS, Endpoint, begin_response, post_bytes, serve, wait_until
from streams import complete_cut_stream, joined, read_chunks
from traffic import Traffic, choices_from, path_of

KEY = "secret"
REPLICAS = [
    ["--threads=1", "--block-size=16"],
    ["--threads=2", "--block-size=32", "--max-num-batched-tokens=24"],
    ["--threads=3", "--block-size=64", "--max-num-seqs=5"],
]


class Router(Endpoint):
    def request(self, method, path, body=None, **headers):
        return super().request(method, path, body, Content_Type="application/json", **headers)

    def is_ready(self):
        with suppress(ConnectionError):
            return self.request("GET", "/readiness").status == 200


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def route(replicas, *flags):
    """With the flags of docs/scaling.md."""
    port, metrics_port = free_ports(2)
    command = [
        Path(sys.executable).with_name("vllm-router"),
        *["--policy=cache_aware", "--worker-urls", *(replica.url for replica in replicas)],
        *["--host=127.0.0.1", f"--port={port}"],
        *["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"],
        *[
            "--health-check-interval-secs=2",
            "--cb-failure-threshold=2",
            "--log-level=error",
            *flags,
        ],
    ]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            router = Router(port)
            wait_until(lambda: process.poll() is not None or router.is_ready())
            yield router
        finally:
            process.kill()


@contextmanager
def cluster(build, folder, *flags, router_flags=(), doomed=False):
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(serve(build, folder, *own, *flags, may_be_killed=doomed))
            for own in REPLICAS
        ]
        yield stack.enter_context(route(replicas, *router_flags)), replicas


# ---- What they read ----


@pytest.fixture(scope="module")
def replica(build, tmp_path_factory):
    folder = AgentModel(tmp_path_factory.mktemp("replica"), "json").folder
    with serve(build, folder, "--max-model-len=512", "--block-size=32") as server:
        yield server


def test_render_gives_the_ids_that_a_request_runs_on(replica):
    ids = {"return_token_ids": True, "max_tokens": 1}
    chat = {"messages": user("hi"), "tools": chat_tools(READ), **ids}
    rendered = replica.request("POST", "/v1/chat/completions/render", chat).json()["token_ids"]
    assert rendered == replica.complete(chat).json()["prompt_token_ids"]
    response = {"input": "hi", "tools": [{"type": "function", **READ}]}
    count = replica.request("POST", "/v1/responses", response | {"max_output_tokens": 1}).json()[
        "usage"
    ]["input_tokens"]
    assert (
        len(replica.request("POST", "/v1/responses/render", response).json()["token_ids"]) == count
    )
    prompts = {"prompt": ["one", "two"], **ids}
    listed = replica.request("POST", "/v1/completions/render", prompts).json()
    choices = replica.complete(prompts).json()["choices"]
    assert [each["token_ids"] for each in listed] == [each["prompt_token_ids"] for each in choices]


def test_what_the_inference_gateway_scrapes(replica):
    for name in [
        "num_requests_waiting",
        "num_requests_running",
        "kv_cache_usage_perc",
        "gpu_cache_usage_perc",
    ]:
        replica.wait_for(f"vllm:{name}", 0)
    pages = replica.request("GET", "/get_server_info").json()["num_blocks"]
    assert replica.metric("vllm:cache_config_info", block_size="32", num_gpu_blocks=str(pages)) == 1
    assert replica.metric("vllm:lora_requests_info", max_lora="0", running_lora_adapters="") == 0


@pytest.mark.parametrize("public", [False, True])
def test_scrapers_send_no_key(build, attentive, public):
    with serve(build, attentive, f"--api-key={KEY}", *["--public-metrics"] * public) as server:
        for path in ["/metrics", "/get_load"]:
            assert server.request("GET", path).status == (200 if public else 401)
        assert server.request("GET", "/get_server_info").status == 401
        assert server.request("POST", "/v1/completions/render", {"prompt": "a"}).status == 401


def test_the_load_counts_sequences(build, attentive):
    with (
        serve(build, attentive, "--max-num-seqs=2") as server,
        server.send(post_bytes(ENDLESS | {"n": 5})),
    ):
        server.wait_for_load(2, waiting=3)
        assert server.request("GET", "/get_load").json() == {"load": 5}


# ---- Behind the router ----


@pytest.mark.slow
def test_every_route_and_the_key_pass_the_router(build, tmp_path):
    AgentModel(tmp_path, "json")
    flags = [f"--api-key={KEY}", "--public-metrics", "--max-model-len=2048"]
    key = {"Authorization": f"Bearer {KEY}", "Host": "llm.example"}
    bodies = {
        "/v1/chat/completions": {"messages": user("hi"), "max_tokens": 2},
        "/v1/completions": {"prompt": "hi"},
        "/v1/embeddings": {"input": "hi"},
        "/v1/responses": {"input": "hi", "max_output_tokens": 2},
        "/v1/messages": {"messages": user("hi"), "max_tokens": 2},
        "/tokenize": {"prompt": "hi"},
    }
    with cluster(build, tmp_path, *flags, router_flags=[f"--api-key={KEY}"]) as (router, _):
        for path in ["/v1/models", "/health_generate", "/get_model_info", "/get_server_info"]:
            assert router.request("GET", path, **key).json()
        assert [each["load"] for each in router.request("GET", "/get_loads").json()["workers"]] == [
            0
        ] * 3
        for path, body in bodies.items():
            assert router.request("POST", path, body, **key).json()


@pytest.mark.slow
def test_a_conversation_goes_back_to_the_replica_that_has_it(build, tmp_path):
    """With tools, for which the router has only the render route to go by."""
    AgentModel(tmp_path, "json")
    with cluster(build, tmp_path, "--max-model-len=4096") as (router, _):
        for letter in "abcdef":
            messages, before = user(letter * 1000), 0
            for _ in range(4):
                request = {"messages": messages, "tools": chat_tools(READ), "max_tokens": 1}
                usage = router.complete(request).json()["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= before - 64
                messages = [*messages, {"role": "assistant", "content": "ok"}, *user("go on" * 20)]
                before = usage["prompt_tokens"]


@pytest.mark.slow
def test_a_replica_is_killed_under_load(build, tmp_path):
    traffic = Traffic(build, tmp_path, count=60, longest=800)
    begun = Semaphore(0)

    def client(request):
        """Gives the choices, and how many tokens had come if the stream was cut."""
        if not request["stream"]:
            return choices_from(router, request), None
        chunks = []
        with router.send(post_bytes(request, path_of(request))) as connection:
            response = begin_response(connection)
            assert response.status == 200, response.read()
            for chunk in read_chunks(response):
                chunks.append(chunk)
                if len(chunks) == 1:
                    begun.release()
        cut = [each for each in joined(chunks).values() if "finish_reason" not in each]
        return complete_cut_stream(router, request, chunks), sum(
            len(each["token_ids"]) for each in cut
        )

    with (
        cluster(build, tmp_path, "--max-model-len=2048", doomed=True) as (router, replicas),
        ThreadPoolExecutor(60) as pool,
    ):
        results = pool.map(client, traffic.requests)
        for _ in range(12):
            assert begun.acquire(timeout=TIMEOUT)
        max(replicas, key=lambda each: each.metric("vllm:num_requests_running")).process.kill()
        choices, cuts = zip(*results, strict=True)
        assert list(choices) == traffic.expected
        assert any(cuts), "no stream was cut midway"
        print("tokens before each cut:", *filter(None, cuts))
        for survivor in [each for each in replicas if each.process.poll() is None]:
            assert survivor.metric("vllm:generation_tokens_total") > 0
            survivor.wait_for("vllm:kv_cache_usage_perc", 0)


@pytest.mark.slow
def test_the_client_in_the_docs_survives_a_crash(build, attentive):
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    endless = {str(ID[token]): -100 for token in ["</s>", "<|five|>", "<|six|>"]}
    request = {"model": "m", "messages": user("hi"), "temperature": 3, "logit_bias": endless}
    with (
        cluster(build, attentive, "--max-model-len=3000", doomed=True) as (router, replicas),
        router.client() as client,
    ):
        stream = example["stream"](client, **request, seed=1)
        text = next(stream)
        (busy,) = [each for each in replicas if each.request("GET", "/get_load").json()["load"]]
        busy.process.kill()
        text += "".join(stream)
        assert text == client.chat.completions.create(**request, seed=1).choices[0].message.content
