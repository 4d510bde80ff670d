"""The chat page, in headless Chromium. Screenshots go to the build's screenshots/ folder."""

import json
import math
import re

import pytest
from program import batch, user
from serving import serve

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; </div>'


@pytest.fixture(scope="module")
def browser():
    from browser import chat_page

    with chat_page() as page:
        yield page


@pytest.fixture(autouse=True)
def no_script_errors(browser):
    yield
    assert browser.complaints() == []


@pytest.fixture(scope="module")
def server(build, smollm2):
    with serve(build, smollm2, "--served-model-name", "SmolLM2-135M-Instruct") as running:
        yield running


@pytest.fixture(scope="module")
def scripted_server(build, scripted):
    with serve(build, scripted, "--temperature=0", "--served-model-name", MARKUP) as running:
        yield running


@pytest.fixture
def page(browser, server):
    return browser.open(server.url)


@pytest.fixture
def quick(browser, scripted_server):
    """The page of a model that answers "Hello there" to everything."""
    return browser.open(scripted_server.url)


@pytest.fixture
def screenshot(browser, build):
    folder = build / "screenshots"
    folder.mkdir(exist_ok=True)
    return lambda name: browser.driver.save_screenshot(folder / f"{name}.png")


def rewrite(page, pattern, replacement):
    """Changes the first match in each reply or replay from now on, as it reaches the page."""
    script = "window.rewrite = (text) => text.replace(RegExp(arguments[0], 's'), arguments[1])"
    page.run(script, pattern, replacement)


def play_tokens(page, pieces):
    """Makes the next reply these tokens, each given by its bytes."""
    scores = [{"token": p.decode(errors="replace"), "logprob": -1, "bytes": [*p]} for p in pieces]
    choice = {
        "delta": {"content": b"".join(pieces).decode()},
        "token_ids": list(range(len(pieces))),
        "logprobs": {"content": [score | {"top_logprobs": [score]} for score in scores]},
        "finish_reason": "length",
    }
    rewrite(page, ".*", f"data: {json.dumps({'seed': 1, 'choices': [choice]})}\n\ndata: [DONE]\n\n")


def start_endless_reply(page):
    page.run("""const watched = fetch;
        window.fetch = (path, options) => {
            const body = JSON.stringify({ ...JSON.parse(options.body), ignore_eos: true });
            return watched(path, { ...options, body });
        };""")
    page.send("Write a story about the sea.")
    page.wait_for(".tokens span + span")


# ---- Chatting ----


def test_a_reply_is_what_its_seed_gives_elsewhere(page, build, smollm2, screenshot):
    screenshot("empty")
    profile = page.text("#profile")
    page.set(system="Be brief.", temperature=0.8, max_tokens=40)
    text = page.ask("Why does a boat need a keel?")
    request = {
        "messages": [{"role": "system", "content": "Be brief."}, *user(page.text(".question"))],
        "seed": page.text(".seed").removeprefix("seed "),
        "temperature": 0.8,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 5,
    }
    [expected] = batch(build, smollm2, [request])
    [choice] = expected["choices"]
    assert text == choice["message"]["content"]
    assert (page.text("#model"), profile) == (
        "SmolLM2-135M-Instruct",
        expected["system_fingerprint"],
    )
    assert page.text(".count") == f"{expected['usage']['completion_tokens']} tokens"
    assert re.fullmatch(r"\d+\.\d tokens/s", page.text(".speed"))

    scores, spans = choice["logprobs"]["content"], page.all(".tokens span")
    for score, span in zip(scores[:3], spans, strict=False):
        doubt = sum(math.exp(score["logprob"]) < limit for limit in [0.75, 0.4, 0.15, 0.05])
        assert f"doubt-{doubt}" in span.get_attribute("class")
    page.hover(spans[1])
    shown = [row.text for row in page.all("#alternatives span:last-child")]
    assert shown[0] == f"{math.exp(scores[1]['top_logprobs'][0]['logprob']):.2%}"
    assert page.text("#alternatives .chosen span:first-child") == scores[1]["token"].replace(
        " ", "·"
    )
    screenshot("alternatives")


def test_only_the_settings_that_are_filled_in_are_sent(quick):
    quick.ask("one")
    quick.set(temperature=0, top_k=3, seed=2**64 - 1)
    quick.ask("two")
    first, second = quick.run("return sent")
    assert not {"temperature", "top_p", "top_k", "max_tokens", "seed"} & first.keys()
    assert {name: second[name] for name in second.keys() - first.keys()} == {
        "temperature": 0,
        "top_k": 3,
        "seed": str(2**64 - 1),
    }
    assert quick.text(".seed") == f"seed {2**64 - 1}"
    assert quick.replay()[0] != "bad"


def test_an_invalid_setting_is_pointed_out_even_if_hidden(quick):
    quick.set(top_p=7)
    quick.last("#toggle-settings").click()
    quick.send("hello")
    assert quick.focused.get_attribute("name") == "top_p"
    assert quick.run("return sent") == []


def test_turns_add_up_until_a_new_chat(quick):
    reply = {"role": "assistant", "content": quick.ask("one")}
    quick.ask("two")
    quick.last("#new-chat").click()
    assert not quick.all(".reply")
    quick.ask("three")
    sent = [body["messages"] for body in quick.run("return sent")]
    assert sent == [user("one"), [*user("one"), reply, *user("two")], user("three")]


def test_a_new_chat_drops_a_reply_in_progress(page):
    start_endless_reply(page)
    page.last("#new-chat").click()
    page.settle()
    page.set(max_tokens=1)
    page.ask("Hi")
    assert page.run("return sent")[-1]["messages"] == user("Hi")
    assert page.text(".ending") == "Reached the token limit"


def test_text_stays_text(quick):
    play_tokens(quick, [MARKUP.encode()])
    assert quick.ask(MARKUP) == MARKUP
    quick.hover(quick.last(".tokens span"))
    assert quick.text(".question") == quick.text(".tokens") == quick.text("#model") == MARKUP
    assert MARKUP.replace(" ", "·") in quick.text("#alternatives")
    rewrite(quick, ".*", f"data: {json.dumps({'error': {'message': MARKUP}})}\n\n")
    quick.ask("again")
    assert quick.text("#error").endswith(MARKUP)
    assert not quick.all("img, b")


def test_tokens_that_share_a_character_share_a_span(quick):
    play_tokens(quick, [b"a", b"\xf0\x9f", b"\xa6", b"\x8a", b"b"])
    quick.ask("fox")
    spans = quick.all(".tokens span")
    assert [span.text for span in spans] == ["a", "🦊", "b"]
    quick.hover(spans[1])
    assert len(quick.all("#alternatives div")) == 3


def test_the_keyboard_reaches_everything(quick):
    keys = quick.keys
    quick.press("one", keys.SHIFT, keys.ENTER, keys.NULL, "two", keys.ENTER)
    quick.settle()
    assert quick.text(".question") == "one\ntwo"
    assert [span.text.strip() for span in quick.all(".tokens span")] == ["Hello", "there", "end"]
    quick.press(keys.SHIFT, keys.TAB)
    quick.press(keys.ENTER)
    quick.settle()
    assert quick.text(".verdict strong") == "The bits match"
    quick.press(keys.SHIFT, keys.TAB)
    quick.press(keys.ARROW_RIGHT)
    assert quick.text("#alternatives .chosen span:first-child") == "·there"
    quick.press(keys.ESCAPE)
    assert not quick.last("#alternatives").is_displayed()
    quick.last("#colour").send_keys(keys.SPACE)
    assert quick.last(".text").is_displayed()
    assert not quick.last(".tokens").is_displayed()


@pytest.mark.parametrize("dark", [False, True])
def test_a_phone_needs_no_sideways_scrolling(browser, server, screenshot, dark):
    page = browser.open(server.url, width=360, height=740, dark=dark)
    page.set(max_tokens=24, seed=1)
    screenshot(f"phone-settings-{'dark' if dark else 'light'}")
    page.last("#toggle-settings").click()
    page.ask("What is at https://example.com/" + "a" * 50)
    page.replay()
    screenshot(f"phone-{'dark' if dark else 'light'}")
    for box in page.all("html, #scroller"):
        assert box.get_property("scrollWidth") <= box.get_property("clientWidth")
    red = re.search(r"\d+", page.last("body").value_of_css_property("background-color"))[0]
    assert (int(red) < 128) == dark


# ---- Replays ----


def test_a_replay_among_others_matches(page, screenshot):
    page.set(temperature=1, max_tokens=32)
    page.ask("Describe a storm at sea.")
    tone, verdict = page.replay()
    screenshot("replay")
    assert tone == "good"
    assert re.search(r"The bits match .* alongside [1-4] other .* hash ✓ [0-9a-f]{16}", verdict)
    original, *others, replay = page.run("return sent")
    assert len(others) == 4
    assert replay.pop("cache_salt")
    assert replay == original | {"seed": page.text(".seed").removeprefix("seed ")}


def test_a_replay_that_ran_alone_says_so(browser, build, scripted):
    with serve(build, scripted, "--temperature=0") as server:
        page = browser.open(server.url)
        page.ask("hi")
        page.run("""const watched = fetch;
            window.fetch = async (path, options) => options.body.includes("ignore_eos")
                ? new Response("", { status: 429 }) : watched(path, options);""")
        tone, verdict = page.replay()
    assert tone == "unsure"
    assert "none of the other requests" in verdict


@pytest.mark.parametrize(
    ("pattern", "replacement", "row"),
    [
        ('"logits_hash":"', "$&f", "Logits hash ✗"),
        (r'"token_ids":\[', "$&1", "Reply tokens ✗ differ from token 1"),
        (r'"prompt_token_ids":\[', "$&1", "Prompt tokens ✗ differ from token 1"),
        (r'"logprob":[^,]*', '"logprob":-1e-30', "Logprobs ✗ differ from token 1"),
    ],
)
def test_any_difference_is_a_mismatch(quick, screenshot, pattern, replacement, row):
    quick.ask("hi")
    rewrite(quick, pattern, replacement)
    tone, verdict = quick.replay()
    screenshot("mismatch")
    assert (tone, verdict.count("✗")) == ("bad", 1)
    assert verdict.startswith("The bits differ")
    assert row in verdict


def test_a_stopped_reply_is_compared_as_far_as_it_went(page, screenshot):
    start_endless_reply(page)
    page.last("#stop").click()
    page.settle()
    assert page.text(".ending") == "Stopped"
    tone, verdict = page.replay()
    screenshot("stopped")
    assert tone == "unsure"
    assert "no hash" in verdict
    assert f"Reply tokens ✓ all {page.text('.count').split()[0]} equal" in verdict

    # Both in one script, so that the replay cannot end in between.
    page.run("arguments[0].click(); arguments[1].click()", page.last(".replay"), page.last("#stop"))
    page.settle()
    assert page.text(".verdict strong") == "Replay stopped"


# ---- Errors and the key ----


def test_a_refused_message_is_explained_and_given_back(quick, screenshot):
    assert quick.ask("z" * 300) is None
    screenshot("error")
    assert re.fullmatch(r"The server answered 400: .*256.*", quick.text("#error"))
    assert quick.last("#message").get_property("value") == "z" * 300
    quick.last("#message").clear()
    quick.ask("hi")
    assert quick.run("return sent")[-1]["messages"] == user("hi")
    assert quick.text("#error") == ""


def test_a_broken_stream_keeps_what_came(quick):
    play_tokens(quick, [b"Half"])
    quick.run("""const whole = rewrite;
        window.rewrite = (text) => whole(text).replace('"length"', "null").split("data: [")[0];""")
    assert quick.ask("hi") == "Half"
    assert quick.text(".ending") == "Cut short by an error"
    assert "connection closed" in quick.text("#error")


def test_a_server_that_has_gone(browser, build, scripted):
    with serve(build, scripted, "--temperature=0") as server:
        page = browser.open(server.url)
        page.ask("hi")
    assert page.replay() == ("bad", "The replay failed The server cannot be reached.")
    page.ask("again")
    assert page.text("#error") == "The server cannot be reached."


def test_the_key_is_asked_for_until_it_is_right(browser, build, scripted, screenshot):
    with serve(build, scripted, "--temperature=0", "--api-key", "sesame") as server:
        page = browser.open(server.url)
        page.press("wrong", page.keys.ENTER)
        page.wait_for("#key-error:not(:empty)")
        screenshot("key")
        page.press("sesame", page.keys.ENTER)
        page.wait_for("dialog:not([open])")
        assert page.ask("hi").strip() == "Hello there"
        assert page.run("return localStorage.length + sessionStorage.length") == 0
