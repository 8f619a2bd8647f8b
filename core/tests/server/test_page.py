"""The chat page, in a real browser."""

import json
import re

import pytest

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def say(page, text, max_tokens=16):
    page.get_by_text("Settings").click()
    page.fill("#temperature", "0")
    page.fill("#max-tokens", str(max_tokens))
    page.get_by_text("Settings").click()
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def finished_reply(page):
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant .text").last.text_content()


def test_a_conversation_streams_and_stays_text(server, engine, page):
    page.goto(server.url)
    messages = []
    for text in (MARKUP, "And then?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        expected = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=16)
        messages.append(expected.choices[0].message)
        assert finished_reply(page) == expected.choices[0].message.content
    assert page.locator(".user .text").first.text_content() == MARKUP
    assert (page.locator("#log img, #log b").count(), page.title()) == (0, "modelbay")
    expect(page.locator(".note").last).to_have_text(re.compile(r"16 tokens, [\d.]+ tokens/s"))
    expect(page.locator("#attach")).to_be_hidden()
    page.get_by_text("New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_a_models_markup_stays_text(server, page):
    chunk = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    body = f"data: {chunk}\n\ndata: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    page.goto(server.url)
    say(page, "Hello")
    assert finished_reply(page) == MARKUP
    assert page.locator("#log img, #log b").count() == 0


def test_stop_ends_the_request(server, page, fault):
    def abandoned():
        return server.metric("requests_total", route="/v1/chat/completions", status=499) or 0

    before = abandoned()
    page.goto(server.url)
    with fault("slow"):
        say(page, "Hello", 900)
        expect(page.locator(".assistant .text")).not_to_be_empty()
        page.click("#stop")
        expect(page.locator(".assistant .note")).to_contain_text("stopped")
        server.wait_until_idle()
    assert abandoned() == before + 1


def test_a_refused_message_is_explained_and_given_back(server, page):
    page.goto(server.url)
    say(page, "a" * 2000)
    expect(page.locator("#problem")).to_contain_text("the context holds 1024")
    expect(page.locator("#prompt")).to_have_value("a" * 2000)
    expect(page.locator("article")).to_have_count(0)


def test_the_plugins_status_is_shown(server, page):
    page.goto(server.url)
    page.get_by_text("Plugins").click()
    expect(page.locator("#plugins")).to_contain_text(re.compile(r"modelbay-llama \S+: ok"))
