"""HTTP itself, who may call the server, and how it starts."""

import json
import socket
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
from program import TIMEOUT, keel, user
from serving import HELLO, post_bytes, read_reply, read_to_end, serve, wait_until

PAGE = Path(__file__).parents[2] / "src/server/page"
FOX = {"prompt": "c", "temperature": 0}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGEST_BODY = 16 << 20


@pytest.fixture(scope="module")
def server(build, attentive):
    with serve(build, attentive) as running:
        yield running


def text_of(reply):
    return reply.json()["choices"][0]["text"]


def test_one_connection_serves_everything_in_turn(server):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)
    connection.connect()
    first_socket = connection.sock
    for method, path, body, status in [
        ("POST", "/v1/completions?api-version=1&x=/y", FOX, 200),
        ("POST", "/v1/completions/", FOX | {"stream": True}, 200),
        ("POST", "/v1/completions", {"n": 0}, 400),
        ("HEAD", "/", None, 200),
        ("HEAD", "/nowhere", None, 404),
        ("GET", "/v1/completions", None, 405),
        ("GET", f"{server.url}/health?a", None, 200),
    ]:
        connection.request(method, path, body and json.dumps(body))
        response = connection.getresponse()
        assert (response.status, bool(response.read())) == (status, method != "HEAD")
    assert connection.sock is first_socket
    connection.close()


def test_pipelined_requests_are_answered_in_order(server):
    last = post_bytes({"prompt": "b", "temperature": 0}, headers="Connection: close\r\n")
    with server.send(post_bytes(FOX) + HEALTH + b"\r\n" + last) as connection:
        replies = read_to_end(connection).decode().split("HTTP/1.1 200 OK")[1:]
    assert all(a in b for a, b in zip(["🦊", '"ok"', "Go END"], replies, strict=True))


def test_head_has_the_length_of_get_and_no_body(server):
    with server.send(b"HEAD /v1/models HTTP/1.0\r\n\r\n") as connection:
        head, body = read_to_end(connection).split(b"\r\n\r\n")
    length = len(server.request("GET", "/v1/models").body)
    assert (b"Content-Length: %d\r\n" % length in head, body) == (True, b"")


def test_an_http_1_0_stream_has_no_chunks(server):
    request = post_bytes(FOX | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
    with server.send(request) as connection:
        reply = read_reply(connection)
    assert "Transfer-Encoding" not in reply.headers
    assert "".join(chunk["choices"][0]["text"] for chunk in reply.chunks()) == "🦊"


def test_a_body_in_chunks(server):
    data = json.dumps(FOX).encode()
    assert text_of(server.request("POST", "/v1/completions", iter([data[:5], data[5:]]))) == "🦊"


def test_expect_continue(server):
    head, body = post_bytes(FOX, headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with server.send(head + b"\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert text_of(read_reply(connection)) == "🦊"
    too_large = POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (LARGEST_BODY + 1)
    with server.send(too_large) as connection:
        assert read_to_end(connection).startswith(b"HTTP/1.1 413")


def test_the_largest_body(server):
    largest = json.dumps(FOX).encode().ljust(LARGEST_BODY)
    assert text_of(server.request("POST", "/v1/completions", largest)) == "🦊"
    # This client reads nothing before it has sent everything.
    assert "16 MiB" in server.request("POST", "/v1/completions", largest + b" ").error(413).message


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"hello\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),  # the start of TLS
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (POST + b"Content-Length: %d\r\n\r\n" % 2**70, 413),
        (CHUNKED + b"1000001\r\n", 413),
        (POST + b"Content-Encoding: gzip\r\n\r\n", 415),
        (POST + b"Cookie: " + b"a" * (32 << 10), 431),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_json_and_its_connection_closed(server, data, status):
    with server.send(data) as connection:
        reply = read_reply(connection)
        assert reply.error(status).message
        assert (reply.headers["Connection"], connection.recv(1)) == ("close", b"")


def test_unknown_paths_and_methods(server):
    assert "/v1/moderations" in server.request("POST", "/v1/moderations", {}).error(404).message
    assert server.request("GET", "/healthy").error(404).code == "unknown_url"
    for method, path, allowed in [("GET", "/tokenize", "POST"), ("BREW", "/health", "GET, HEAD")]:
        reply = server.request(method, path)
        assert method in reply.error(405).message
        assert reply.headers["Allow"] == f"{allowed}, OPTIONS"


@pytest.mark.parametrize(
    ("path", "file", "kind"),
    [
        ("/", "index.html", "html"),
        ("/page.js", "page.js", "javascript"),
        ("/page.css", "page.css", "css"),
    ],
)
def test_the_page(server, path, file, kind):
    reply = server.request("GET", path)
    assert reply.body == (PAGE / file).read_bytes()
    assert reply.headers["Content-Type"] == f"text/{kind}; charset=utf-8"
    assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'")
    assert "unsafe" not in reply.headers["Content-Security-Policy"]


# ---- Access ----


def test_foreign_origins_are_refused(server):
    for origin in ["http://site.example", "null", "http://127.0.0.1:1", f"{server.url}.example"]:
        for reply in [
            server.complete(FOX, Origin=origin),
            server.request("OPTIONS", "/v1/completions", Origin=origin),
        ]:
            assert "--allowed-origins" in reply.error(403).message
            assert "Access-Control-Allow-Origin" not in reply.headers
    assert text_of(server.complete(FOX, Origin=server.url)) == "🦊"


@pytest.mark.parametrize("allowed", ["http://a.example,http://b.example:3000", '["*"]'])
def test_configured_origins(build, attentive, allowed):
    origin = "http://b.example:3000"
    with serve(build, attentive, f"--allowed-origins={allowed}", "--api-key=k") as server:
        asked = {"Access_Control_Request_Headers": "authorization, x-stainless-os"}
        preflight = server.request("OPTIONS", "/v1/completions", Origin=origin, **asked)
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
        streamed = server.complete(FOX | {"stream": True}, Origin=origin, Authorization="Bearer k")
        replies = [preflight, streamed, server.complete(FOX, Origin=origin)]
        assert [reply.status for reply in replies] == [200, 200, 401]
        assert {reply.headers["Access-Control-Allow-Origin"] for reply in replies} == {origin}
        other = server.request("GET", "/health", Origin="http://b.example")
        assert other.status == (200 if "*" in allowed else 403)


def test_a_strangers_name_for_loopback_is_refused(build, attentive, server):
    def status(running, host, path="/v1/models", **more):
        return running.request("GET", path, Host=host, Origin=f"http://{host}", **more).status

    for host in ["localhost:1", "LOCALHOST", "a.localhost", "127.0.0.1", "[::1]:80", "a.internal"]:
        assert status(server, host) == 200
    for host in ["site.example", "localhost.site.example", "127.0.0.1.example:80", "notlocalhost"]:
        assert status(server, host) == 403
    assert status(server, "site.example", "/health") == 200
    with serve(build, attentive, "--allowed-hosts=site.example") as proxied:
        assert (status(proxied, "site.example:443"), status(proxied, "other.example")) == (200, 403)
    with serve(build, attentive, "--api-key=k") as guarded:
        assert status(guarded, "site.example", Authorization="Bearer k") == 200


@pytest.mark.parametrize(
    ("flags", "variable"), [([], "sk-right"), (["--api-key=sk-right"], "sk-wrong")]
)
def test_the_api_key(build, attentive, flags, variable):
    with serve(build, attentive, *flags, environment={"KEEL_API_KEY": variable}) as server:
        for key in ["sk-wrong", "sk-righ", "sk-right1"]:
            with server.client(key) as client, pytest.raises(openai.AuthenticationError):
                client.chat.completions.create(model="m", **HELLO)
        with server.client("sk-right") as client:
            assert client.chat.completions.create(model="m", **HELLO).choices
        for path in ["/v1/completions", "/chat/completions", "/tokenize", "/detokenize"]:
            assert server.request("POST", path, FOX).error(401).code == "invalid_api_key"
        for path in ["/v1/models", "/v1/models/m", "/models", "/metrics", "/tokenizer_info", "/x"]:
            assert server.request("GET", path).headers["WWW-Authenticate"] == "Bearer"
        for path in ["/health", "/", "/page.js", "/page.css"]:
            assert server.request("GET", path).status == 200
        with server.send(POST + b"Content-Length: 1000000\r\n\r\n") as bodiless:
            assert read_reply(bodiless).error(401).message
        assert "sk-" not in server.log()


def test_prompts_are_not_logged(server):
    for more in [{}, {"stream": True}, {"n": 0}]:
        server.complete({"messages": user("PLUM-41"), "max_tokens": 2, **more})
    server.request("POST", "/tokenize?PLUM-41", b'{"prompt": "PLUM-41')
    assert "PLUM" not in server.log()


# ---- Starting ----


def test_it_listens_on_loopback(server):
    assert server.url == f"http://127.0.0.1:{server.port}"
    assert "warning" not in server.log()


def test_a_port_in_use_shows_before_the_model_is_opened(build, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = keel(build, "serve", tmp_path, f"--port={port}", status=2).stderr
    assert message.startswith(f"keel: cannot listen on port {port} of 127.0.0.1: it is in use")


def test_a_port_is_free_again_at_once(build, attentive):
    with serve(build, attentive) as first:
        assert first.request("GET", "/health", Connection="close").status == 200
    with serve(build, attentive, f"--port={first.port}") as second:
        assert second.port == first.port


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--port=65536", "65535"),
        ("--api-key=", "API key"),
        ("--api-key=two\rlines", "API key"),
        ("--allowed-origins=http://a.example/", "no final slash"),
        ("--allowed-origins=a.example", "--allowed-origins"),
        ("--allowed-hosts=a.example:80", "no port"),
        ("--served-model-name=a,,b", "--served-model-name"),
        ("--timeout=0", "above 0"),
    ],
)
def test_bad_flags(build, tmp_path, flag, complaint):
    assert complaint in keel(build, "serve", tmp_path, "--port=0", flag, status=2).stderr


def test_the_limit_on_open_files(build, attentive):
    launcher = ["sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 400 && exec "$@"', "sh"]
    with serve(build, attentive, launcher=launcher) as server:
        assert "allows only 208 connections" in server.log()
        connections = [server.send() for _ in range(200)]
        wait_until(lambda: server.metric("keel:connections") == 201)
        for connection in connections:
            connection.close()
