"""The Python package over libkeel.so under threads, Ctrl-C, forks and exit."""

import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from program import ID, TIMEOUT, user
from serving import ENDLESS, wait_until

import keel
from keel import _c

FOREVER = {name: ENDLESS[name] for name in ["temperature", "max_tokens"]}


class Stats(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), *_c.fields(ctypes.c_int32, "running waiting pages")]


def stats(llm):
    result = Stats(ctypes.sizeof(Stats))
    _c.library().keel_engine_get_stats(llm._engine.handle, ctypes.byref(result))
    return result


def thread_count():
    return len(os.listdir("/proc/self/task"))  # noqa: PTH208


@pytest.fixture
def llm(attentive):
    with keel.LLM(attentive, threads=1, max_num_seqs=4) as llm:
        yield llm


def test_threads_get_what_they_would_get_alone(llm):
    def work(seed):
        result = llm.chat(user("a" * seed), n=2, max_tokens=20, temperature=9, seed=seed)
        return result, llm.score(result.prompt_token_ids)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(24))) == list(map(work, range(24)))


@pytest.mark.parametrize("method", ["generate", "score"])
def test_ctrl_c_cancels_the_call_and_leaves_the_llm_usable(llm, ctrl_c, method):
    def interrupt():
        wait_until(lambda: stats(llm).running)
        assert stats(llm).running + stats(llm).waiting <= 8
        ctrl_c()

    before = llm.generate("a", seed=1, max_tokens=9, temperature=9)
    length, options = (1, FOREVER) if method == "generate" else (llm.max_model_len, {})
    with ThreadPoolExecutor() as pool:
        interrupter = pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            getattr(llm, method)([[ID["z"]] * length] * 10, **options)
        interrupter.result()
    wait_until(lambda: not (stats(llm).running or stats(llm).waiting or stats(llm).pages))
    assert llm.generate("a", seed=1, max_tokens=9, temperature=9) == before


def test_closing_stops_the_calls_of_other_threads(llm):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(llm.generate, ENDLESS["prompt"], **FOREVER) for _ in range(2)]
        wait_until(lambda: stats(llm).running + stats(llm).waiting == 2)
        llm.close()
        for call in calls:
            with pytest.raises(keel.KeelError, match="closed during the call"):
                call.result(TIMEOUT)
    assert not llm._engine.handle
    for method in [llm.generate, llm.score, llm.encode]:
        with pytest.raises(keel.KeelError, match="is closed"):
            method("a")


def test_an_llm_that_is_dropped_frees_its_engine(attentive):
    before = thread_count()
    llm = keel.LLM(attentive, threads=2)
    llm.generate("a", max_tokens=1)
    assert thread_count() > before
    del llm
    wait_until(lambda: thread_count() <= before)


ENDINGS = {
    "ctrl-c": "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start(); endless()",
    "daemon": "threading.Thread(target=endless, daemon=True).start(); time.sleep(0.2)",
    "fork": "sys.exit(os.waitstatus_to_exitcode(os.wait()[1])) if os.fork() else endless()",
}


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("ctrl-c", -signal.SIGINT, "KeyboardInterrupt"),
        ("daemon", 0, ""),
        ("fork", 1, "does not survive a fork"),
    ],
)
def test_a_script_ends(build, attentive, ending, status, message):
    script = f"""if True:
        import keel, os, signal, sys, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = keel.LLM(sys.argv[1], threads=1)
        endless = lambda: llm.generate({ENDLESS["prompt"]}, **{FOREVER})
        {ENDINGS[ending]}"""
    result = subprocess.run(
        [sys.executable, "-c", script, attentive],
        env=os.environ | {"PYTHONPATH": str(build / "python")},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == status, result.stderr
    assert message in result.stderr
