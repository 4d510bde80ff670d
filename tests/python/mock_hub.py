"""A Hugging Face Hub on loopback. huggingface_hub can download from it, too.

As on the real one, a small file redirects within the Hub, and a large one to a storage server that
has another origin, answers only GET, and has ETags of its own.
"""

import hashlib
import json
import re
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

NAME = "acme/tiny"


def is_large(file: str) -> bool:
    return file.endswith((".safetensors", ".bin", ".gguf"))


def git_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag(file: str, content: bytes) -> str:
    return hashlib.sha256(content).hexdigest() if is_large(file) else git_hash(content)


@dataclass
class Request:
    method: str
    path: str
    headers: Message

    @property
    def is_listing(self) -> bool:
        return "/revision/" in self.path

    def describes(self, file: str) -> bool:
        return self.method == "HEAD" and self.path.endswith("/" + file)

    def downloads(self, file: str = "") -> bool:
        """Whether this asks for the bytes of `file`, or of any file."""
        has_content = self.path.startswith(("/storage/", "/api/resolve-cache/"))
        return self.method == "GET" and has_content and self.path.endswith(file)


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes = b""
    cut_at: int | None = None  # the connection closes after this much of the body
    pause_at: int | None = None  # the rest of the body waits for MockHub.resume


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        hub = self.server.hub
        request = Request(self.command, urlsplit(self.path).path, self.headers)
        self.server.requests.append(request)
        reply = self.server.route(request)
        hub.tamper(request, reply)
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(len(reply.body)), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        body = reply.body[: reply.cut_at] if self.command == "GET" else b""
        if reply.pause_at is not None:
            self.wfile.write(body[: reply.pause_at])
            body = body[reply.pause_at :]
            hub.resume.wait(60)
        self.wfile.write(body)
        self.close_connection = reply.cut_at is not None

    do_HEAD = do_GET

    def log_message(self, *arguments) -> None:
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, hub, route, tls: ssl.SSLContext | None = None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.hub, self.route = hub, route
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.connections = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, request, address) -> bool:
        self.connections += 1
        return True

    def handle_error(self, request, address) -> None:
        """Clients hang up early on purpose."""


class MockHub:
    def __init__(self, tls: ssl.SSLContext | None = None):
        self.commits: dict[str, dict[str, bytes]] = {}
        self.refs: dict[str, str] = {}
        self.gate_token: str | None = None
        self.tamper: Callable[[Request, Reply], None] = lambda request, reply: None
        self.resume = threading.Event()
        self.front = Server(self, self._route_front, tls)
        self.storage = Server(self, self._route_storage, tls)

    def __enter__(self):
        return self

    def __exit__(self, *exception) -> None:
        self.resume.set()
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def publish(self, files: dict[str, bytes], revision: str = "main") -> str:
        commit = git_hash(b"commit %d" % len(self.commits))
        self.commits[commit], self.refs[revision] = files, commit
        return commit

    def downloads(self, file: str = "") -> list[Request]:
        return [r for r in self.front.requests + self.storage.requests if r.downloads(file)]

    def forget_requests(self) -> None:
        for server in (self.front, self.storage):
            server.requests.clear()
            server.connections = 0

    def _route_front(self, request: Request) -> Reply:
        if match := re.fullmatch(r"/api/resolve-cache/(\w+)/(.+)", request.path):
            file = unquote(match[2])
            content = self.commits[match[1]][file]
            headers = {"ETag": f'W/"{etag(file, content)}"', "X-Repo-Commit": match[1]}
            return _content(request, content, headers)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        name, route, revision, file = map(unquote, re.fullmatch(pattern, request.path).groups())
        if name == "acme/renamed":
            return Reply(307, {"Location": request.path.replace(name, NAME)})
        if name != NAME:
            return Reply(401, {"X-Error-Message": "Invalid username or password."})
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "resolve":
            return self._resolve(request, commit, file)
        files = self.commits[commit]
        if route == "tree":
            listing = [_tree_entry(file, content) for file, content in files.items()]
        else:
            listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return Reply(200, {}, json.dumps(listing).encode())

    def _resolve(self, request: Request, commit: str, file: str) -> Reply:
        authorization = request.headers["Authorization"]
        if self.gate_token and authorization != f"Bearer {self.gate_token}":
            return Reply(403 if authorization else 401, {"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit}
        content = self.commits[commit].get(file)
        if content is None:
            return Reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        headers["X-Linked-Etag"] = f'"{etag(file, content)}"'
        if not is_large(file):
            headers["Location"] = f"/api/resolve-cache/{commit}/{quote(file)}"
            return Reply(307, headers, b"Temporary Redirect")
        headers["X-Linked-Size"] = str(len(content))
        headers["Location"] = f"{self.storage.url}/storage/{commit}/{quote(file)}?Signature=1"
        return Reply(302, headers, b"Found")

    def _route_storage(self, request: Request) -> Reply:
        if request.method != "GET":
            return Reply(403, {})
        commit, file = unquote(request.path).removeprefix("/storage/").split("/", 1)
        return _content(request, self.commits[commit][file], {"ETag": f'"{"e" * 64}"'})


def _tree_entry(file: str, content: bytes) -> dict:
    entry = {"type": "file", "path": file, "size": len(content), "oid": git_hash(content)}
    if is_large(file):
        entry["lfs"] = {"oid": etag(file, content), "size": len(content), "pointerSize": 130}
    return entry


def _content(request: Request, content: bytes, headers: dict[str, str]) -> Reply:
    if not (match := re.fullmatch(r"bytes=(\d+)-", request.headers["Range"] or "")):
        return Reply(200, headers, content)
    start, size = int(match[1]), len(content)
    if start >= size:
        return Reply(416, {})
    headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
    return Reply(206, headers, content[start:])
