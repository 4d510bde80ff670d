"""Owns a model and its engine, and keeps them safe from threads, signals and forks."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from typing import TypeVar

from keel import _c
from keel._errors import KeelError, ModelFileError
from keel._options import c_string
from keel._request import Request

T = TypeVar("T")

# The library's `notify` would have the engine's thread wait for the GIL in every step.
POLL_SECONDS = 0.002


def locate(model: str) -> bytes:
    """The path of a model, which the program downloads if it must."""
    if os.path.exists(model):  # noqa: PTH110, since Path("") would be the current folder
        return os.fsencode(model)
    name = c_string("model", model)
    command = [bytes(_c.NATIVE / "keel"), b"pull", b"--no-update", b"--", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as pull:
        assert pull.stdout
        assert pull.stderr
        failure = f"the download of {model} was killed"
        try:
            for line in (data.decode(errors="replace") for data in pull.stderr):
                if line.startswith("keel: "):
                    failure = line.removeprefix("keel: ").rstrip()
                else:
                    print(line, end="", file=sys.stderr)
            path = pull.stdout.read()
        except BaseException:
            pull.kill()
            raise
    if pull.returncode:
        raise ModelFileError(failure, "model")
    return path.removesuffix(b"\n")


def blame(error: Exception, index: int, count: int) -> None:
    if count > 1:
        error.add_note(f"This is about the prompt at index {index}.")


class Engine:
    def __init__(self) -> None:
        self.model, self.handle, self.tokenizer = c_void_p(), c_void_p(), c_void_p()
        self.process = os.getpid()
        self.lock = threading.RLock()  # a signal handler may call close
        self.users = 0
        self.closed = False

    def load(self, path: bytes, options: _c.Options) -> None:
        """The library writes each handle in place, so that close frees it even after Ctrl-C."""
        library = _c.library()
        _c.call(library.keel_model_open, path, byref(self.model))
        _c.call(library.keel_engine_create, self.model, byref(options), byref(self.handle))
        _c.call(library.keel_model_get_tokenizer, self.model, byref(self.tokenizer))

    def close(self) -> None:
        """Stops the calls in progress, of which the last to leave frees the memory."""
        if os.getpid() != self.process:  # a fork has none of the threads that this would wait for
            return
        with self.lock:
            self.closed = True
            if not self.users:
                handle, model = self.handle, self.model
                self.handle, self.model = c_void_p(), c_void_p()
                _c.library().keel_engine_destroy(handle)
                _c.library().keel_model_close(model)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if os.getpid() != self.process:
            raise KeelError("an LLM does not survive a fork; create it in the process that uses it")
        with self.lock:
            self.users += 1
        try:
            if self.closed:
                raise KeelError("this LLM is closed")
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.closed:
                    self.close()

    def call(self, work: Callable[["Call"], T]) -> T:
        """Does work that holds the library's handles.

        KeyboardInterrupt can strike anywhere in the main thread, and within a callback from C it
        would be lost, so that thread only waits for another.
        """
        call = Call(self)

        def guarded() -> T:
            with self.in_use():
                return work(call)

        if threading.current_thread() is not threading.main_thread():
            return guarded()
        with ThreadPoolExecutor(1, "keel") as pool:
            try:
                return pool.submit(guarded).result()
            finally:
                call.abandoned = True


class Call:
    """One use of an engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.abandoned = False

    def is_stopped(self) -> bool:
        return self.abandoned or self.engine.closed

    def check(self) -> None:
        if self.is_stopped():
            raise KeelError("this LLM was closed during the call")

    def run(self, requests: list[Request], window: int) -> None:
        """Runs them to their ends. A submitted request holds memory, so only `window` are."""
        waiting = deque(enumerate(requests))
        running: dict[int, Request] = {}
        try:
            while (waiting or running) and not self.is_stopped():
                while waiting and len(running) < window and not self.is_stopped():
                    index, request = waiting.popleft()
                    running[index] = request
                    request.submit(self.engine.handle)
                time.sleep(POLL_SECONDS)
                for index, request in list(running.items()):
                    try:
                        if request.read_events(self.is_stopped):
                            running.pop(index).release()
                    except KeelError as error:
                        blame(error, index, len(requests))
                        raise
        finally:
            for request in running.values():
                request.release()
        self.check()
