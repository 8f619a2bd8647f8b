"""The chat page, in a real browser. Most replies are scripted, by routing the page's requests."""

import base64
import io
import json
import re

import httpx
import pytest
from PIL import Image

from modelbay.cli.chat_file import ChatFile
from modelbay.server.page_routes import MAX_CHARACTERS, MAX_TEXTS

expect = pytest.importorskip("playwright.sync_api").expect

CHAT = "**/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
TEXT_MODEL = {"id": "text", "takes_pictures": False}
VISION_MODEL = {"id": "vision", "takes_pictures": True}


def stream(*deltas, end="data: [DONE]\n\n"):
    chunks = ({"choices": [{"delta": {"content": d} if type(d) is str else d}]} for d in deltas)
    return ": keep-alive\n\n" + "".join(f"data: {json.dumps(c)}\n\n" for c in chunks) + end


class Script:
    """Stands in for the models. A request gets the next of `replies`, or else "Reply N"."""

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.models, self.key = [TEXT_MODEL, VISION_MODEL], None
        self.replies, self.requests, self.held = [], [], []
        page.context.route("**/v1/models", self._list)
        page.context.route(CHAT, self._reply)

    def open(self):
        self.page.goto(self.url)
        expect(self.page.locator("#welcome")).to_be_visible()

    def hold_next(self):
        self.replies.append(self.held.append)

    def take_held(self):
        while not self.held:
            self.page.wait_for_timeout(10)  # Routes are only served during a call to Playwright.
        return self.held.pop()

    def texts(self):
        """Those of the last request's messages."""
        contents = (message["content"] for message in self.requests[-1]["messages"])
        return [each if type(each) is str else each[-1]["text"] for each in contents]

    def _list(self, route):
        if self.key and route.request.headers.get("authorization") != f"Bearer {self.key}":
            return route.fulfill(status=401)
        route.fulfill(json={"data": [model | {"purpose": "generation"} for model in self.models]})

    def _reply(self, route):
        self.requests.append(route.request.post_data_json)
        reply = self.replies.pop(0) if self.replies else stream(f"Reply {len(self.requests)}")
        reply(route) if callable(reply) else route.fulfill(body=reply)


@pytest.fixture
def script(server, page):
    return Script(page, server.url)


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def press(place, name):
    """Without the mouse, whose every click waits for the browser to draw several frames."""
    button(place, name).press("Enter")


def send(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def wait_for_reply(page):
    expect(page.locator("#send")).to_be_enabled()


def say(page, text):
    count = page.locator(".user").count()
    send(page, text)
    expect(page.locator(".user")).to_have_count(count + 1)
    wait_for_reply(page)


def expect_chat(page, *texts):
    expect(page.locator("article > .text")).to_have_text(list(texts))


def set_up(page, **settings):
    press(page, "Settings")
    for name, value in settings.items():
        page.fill(f"#{name.replace('_', '-')}", str(value))
    page.keyboard.press("Escape")


def wait_until_saved(page):
    page.evaluate("""async () => {
        const { state } = await import("./page/state.js");
        while (state.active.size) await new Promise((resolve) => setTimeout(resolve, 5));
    }""")


def export(page, place="#chats li:has([aria-current])"):
    with page.expect_download() as download:
        press(page.locator(place), "Export")
    return download.value.path()


def picture(size=(8, 8)):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def give_file(page, how, data):
    page.evaluate(
        """([how, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
            document.querySelector("#prompt").dispatchEvent(how === "drop"
                ? new DragEvent(how, { dataTransfer: data, bubbles: true })
                : new ClipboardEvent(how, { clipboardData: data, bubbles: true }));
        }""",
        [how, list(data)],
    )


def test_a_real_conversation_and_its_stop(server, engine, page, fault):
    def abandoned():
        return server.metric("requests_total", route="/v1/chat/completions", status=499) or 0

    page.goto(server.url)
    expect(page.locator("#welcome")).to_contain_text(f"Chat with {server.model}")
    expect(page.locator("#attach")).to_be_hidden()
    set_up(page, temperature=0, max_tokens=16)
    messages = []
    for text in ("Hi", "And then?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        reply = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=16)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    exported = ChatFile(export(page)).read()  # As the terminal chat resumes it.
    assert [turn.reply() for turn in exported.turns] == messages[1::2]
    expect(page.locator(".facts").last).to_have_text(re.compile(r"16 tokens, [\d.]+ tokens/s"))
    expect(page.locator(".ending").last).to_contain_text("Raise that in Settings")

    before = abandoned()
    set_up(page, max_tokens=900)
    with fault("slow"):
        send(page, "Hello")
        expect(page.locator(".assistant .text").nth(2)).not_to_be_empty()
        press(page, "Stop")
        expect(page.locator(".ending").last).to_contain_text("stopped")
        server.wait_until_idle()
    assert abandoned() == before + 1


def test_chats_outlast_a_reload_and_can_be_opened_exported_and_deleted(script, page):
    script.open()
    page.select_option("#model", "vision")
    set_up(page, system="Be brief.", temperature=0.5)
    say(page, "First")
    press(page, "New chat")
    set_up(page, temperature=1)
    say(page, "Second")
    page.fill("#prompt", "A draft")
    wait_until_saved(page)
    page.reload()
    expect_chat(page, "Second", "Reply 2")
    kept = {"#model": "vision", "#system": "Be brief.", "#temperature": "1", "#prompt": "A draft"}
    for field, value in kept.items():
        expect(page.locator(field)).to_have_value(value)

    page.get_by_role("link", name="First").click()
    expect_chat(page, "First", "Reply 1")
    expect(page.locator("#temperature")).to_have_value("0.5")
    file = export(page)
    page.once("dialog", lambda dialog: dialog.accept())
    press(page.locator("#chats li:has([aria-current])"), "Delete")
    expect(page.locator("#chats a")).to_have_text(["Second"])
    expect_chat(page)

    page.set_input_files("#import-files", file)
    expect(page.locator("#chats a")).to_have_text(["First", "Second"])
    say(page, "More")
    assert script.texts() == ["Be brief.", "First", "Reply 1", "More"]

    elsewhere = json.loads(file.read_bytes())
    elsewhere["messages"][1]["content"] = [{"image_url": {"url": f"{script.url}/a.png"}}]
    for content, advice in (
        (file.read_bytes()[:-9], "cannot be read as JSON"),
        (b"[]", "is not a chat"),
        (json.dumps(elsewhere).encode(), "is damaged"),
    ):
        given = {"name": "bad.json", "mimeType": "application/json", "buffer": content}
        page.set_input_files("#import-files", given)
        expect(page.locator("#notice")).to_contain_text(f"bad.json {advice}")
    expect(page.locator("#chats a")).to_have_count(2)


def test_markdown_is_rendered_and_can_be_copied_and_thinking_is_folded(script, page):
    code = 'if a < b:\n    print("&")'
    text = f"Like **this**:\n\n```python\n{code}\n```\n\n- one\n- two\n\n| a |\n|--:|\n| 1 |"
    script.replies = [stream({"reasoning_content": "Let *me* see."}, text[:25], text[25:])]
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    script.open()
    say(page, "Code and a list")
    expect(page.locator(".text li")).to_have_text(["one", "two"])
    expect(page.locator(".text strong")).to_have_text("this")
    expect(page.locator(".text td")).to_have_css("text-align", "right")
    expect(page.locator(".code-k")).to_have_text("if")
    for place, copied in ((".code", code), (".assistant > .row", text)):
        press(page.locator(place), "Copy")
        expect(button(page.locator(place), "Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == copied
        # Over plain HTTP, a page from another machine cannot write through that API.
        page.evaluate("navigator.clipboard.writeText = undefined")

    assert "see." not in page.locator(".assistant").inner_text()
    page.press(".thinking summary", "Enter")
    expect(page.locator(".thinking em")).to_be_visible()


def test_a_replys_text_never_runs_as_html_and_loads_nothing(script, page):
    bait = f"{script.url}/bait"
    text = "\n\n".join(
        [
            MARKUP,
            f"<script>document.title=1</script><style>@import '{bait}';</style>",
            f"![plot]({bait}) [![inner]({bait})]({bait}) ![](data:image/png;base64,AAAA)",
            "[a](javascript:alert(1)) [b](JaVa&#83;cript:alert(1)) [c](/metrics) [d](file:///a)",
            f'[e]({bait} "a\\" onfocus=\\"alert(1)")',
            f'```"><img/src={bait}>\n</code></pre>{MARKUP}\n```',
            f"```html\n{MARKUP}\n```",
        ]
    )
    script.replies = [stream({"reasoning_content": text}, text)]
    script.models = [{"id": MARKUP[:-11]}]
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    script.open()
    say(page, MARKUP)
    page.press(".thinking summary", "Enter")
    expect(page.locator(".code")).to_have_count(4)
    expect(page.locator(".assistant .text p").first).to_have_text(MARKUP)
    expect(page.locator(".user .text")).to_have_text(MARKUP)
    assert page.locator("body :is(img, b, script, style, [onfocus], [onerror])").count() == 0
    links = page.locator(".text a[href]").evaluate_all("all => all.map(a => [a.href, a.rel])")
    assert links == [[bait, "noopener noreferrer"]] * 3
    assert page.title() == f"{MARKUP} · modelbay"
    assert [url for url in requested if url.endswith(("/bait", "/x"))] == []


def test_a_failed_message_and_the_next_one_both_survive(script, page):
    script.hold_next()
    script.replies.append(stream("Half", end=""))
    script.open()
    send(page, "Sent")
    route = script.take_held()
    page.fill("#prompt", "Typed meanwhile")
    route.abort()
    expect(page.locator("#failure")).to_contain_text("cannot be reached")
    expect_chat(page, "Sent")
    press(page, "Retry")
    expect(page.locator("#failure")).to_contain_text("before the reply was complete")
    expect_chat(page, "Sent", "Half")
    press(page, "Retry")
    expect_chat(page, "Sent", "Reply 3")
    assert script.texts() == ["Sent"]
    expect(page.locator("#prompt")).to_have_value("Typed meanwhile")
    expect(page.locator("#failure")).to_be_hidden()

    script.replies.append(lambda route: route.abort())
    say(page, "Unanswered")
    say(page, "Next")
    assert script.texts() == ["Sent", "Reply 3", "Unanswered\n\nNext"]


def test_the_focus_stays_in_a_setting_when_a_reply_ends(script, page):
    script.hold_next()
    script.open()
    send(page, "Hi")
    route = script.take_held()
    press(page, "Settings")
    page.type("#system", "Be ")
    route.fulfill(body=stream("Done"))
    wait_for_reply(page)
    wait_until_saved(page)
    page.keyboard.type("brief")
    expect(page.locator("#system")).to_be_focused()
    expect(page.locator("#system")).to_have_value("Be brief")


def test_a_key_with_a_non_latin_letter_gets_another_try_and_no_key_is_exported(script, page):
    script.key = "the-secret"
    page.goto(script.url)
    expect(page.locator("#problem")).to_have_text("This server needs an API key.")
    for key, problem in (("ключ", "cannot hold “к”"), ("wrong", "That API key is wrong.")):
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.locator("#problem")).to_contain_text(problem)
    page.fill("#key", script.key)
    page.press("#key", "Enter")
    say(page, "Hi")
    expect_chat(page, "Hi", "Reply 1")
    assert script.key not in export(page).read_text(encoding="utf-8")


def test_a_chat_with_pictures_goes_on_with_a_text_model(script, page):
    script.models = [VISION_MODEL, TEXT_MODEL, {"id": "unloaded"}]
    script.open()
    give_file(page, "drop", b"no picture")
    expect(page.locator("#notice")).to_contain_text("a.png cannot be read as a picture")
    give_file(page, "drop", picture())
    give_file(page, "paste", picture((8192, 8)))
    expect(page.locator("#attached img")).to_have_count(2)
    say(page, "What?")
    *parts, _ = script.requests[-1]["messages"][0]["content"]
    small, wide = (base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in parts)
    assert (small, Image.open(io.BytesIO(wide)).size) == (picture(), (4096, 4))

    page.select_option("#model", "text")
    expect(page.locator("#unseen-pictures")).to_be_visible()
    say(page, "Go on")
    assert "image_url" not in json.dumps(script.requests[-1])
    assert script.texts()[0] == "[A picture, which you cannot see.]\n" * 2 + "What?"

    def load_and_refuse(route):
        script.models[2] = TEXT_MODEL | {"id": "unloaded"}
        route.fulfill(status=400, json={"error": {"message": "It takes no pictures."}})

    script.replies.append(load_and_refuse)
    page.select_option("#model", "unloaded")
    say(page, "And you?")
    expect(page.locator(".assistant .text")).to_have_text(["Reply 1", "Reply 2", "Reply 4"])
    page.select_option("#model", "vision")
    say(page, "Look again")
    assert script.requests[-1]["messages"][0]["content"][:2] == parts


def test_the_advice_at_a_full_context_works(server, page):
    def to_the_limit(route):  # A random model may stop anywhere.
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route(CHAT, to_the_limit)
    page.goto(server.url)
    set_up(page, max_tokens=4)
    say(page, "a" * 2000)
    expect(page.locator("#failure")).to_contain_text("of 1,024 tokens. Press Edit and shorten it.")
    press(page, "Edit")
    page.fill("#log textarea", "a" * 600)
    page.press("#log textarea", "Enter")
    expect(page.locator(".facts")).to_contain_text("4 tokens")

    say(page, "b" * 600)
    expect(page.locator(".first-in-context .text")).to_have_text("b" * 600)
    expect(page.locator(".facts").last).to_contain_text("4 tokens")

    set_up(page, max_tokens=100)
    say(page, "c" * 300)
    expect(page.locator(".ending").last).to_contain_text("Regenerate leaves out older messages")
    press(page, "Regenerate")
    expect(page.locator(".facts").last).to_contain_text("100 tokens")
    expect(page.locator(".first-in-context .text")).to_have_text("c" * 300)
    expect(page.locator("article")).to_have_count(6)


def test_a_double_click_sends_one_message(script, page):
    script.hold_next()
    script.open()
    page.fill("#prompt", "Once")
    page.dblclick("#send", delay=20)
    script.take_held().fulfill(body=stream("Whole"))
    expect_chat(page, "Once", "Whole")
    assert len(script.requests) == 1


def test_a_restarted_servers_model_is_named(script, page):
    script.models = [{"id": "old"}]
    page.route("**/health", lambda route: route.fulfill(json=script.models))
    script.open()
    say(page, "Hi")
    script.models = [{"id": "new"}]
    expect(page.locator("#model option")).to_have_text(["new"])
    expect(page.locator("#problem")).to_contain_text("does not offer old, so new answers")
    script.models = [{"id": "newest"}]  # A message does not wait for the page to notice.
    say(page, "Who are you?")
    assert script.requests[-1]["model"] == "newest"
    expect(page.locator(".facts")).to_have_text(["old", "newest"])


def test_a_decimal_comma_is_understood_and_other_numbers_get_a_message(script, page):
    script.open()
    press(page, "Settings")
    page.type("#temperature", "0,7")
    page.fill("#max-tokens", "1,000")
    page.keyboard.press("Escape")
    send(page, "Hi")
    expect(page.locator("#max-tokens-problem")).to_be_visible()
    expect(page.locator("#prompt")).to_have_value("Hi")
    page.fill("#max-tokens", "1000")
    page.select_option("#effort", "none")
    say(page, "Hi")
    (sent,) = script.requests
    assert (sent["temperature"], sent["max_tokens"], sent["reasoning_effort"]) == (
        0.7,
        1000,
        "none",
    )


def test_editing_and_regenerating_lose_no_later_message(script, page):
    script.open()
    say(page, "One")
    say(page, "Two")
    script.replies.append(lambda route: route.abort())
    press(page, "Regenerate")
    expect(page.locator("#failure")).to_be_visible()
    expect_chat(page, "One", "Reply 1", "Two", "Reply 2")
    press(page, "Regenerate")
    expect_chat(page, "One", "Reply 1", "Two", "Reply 4")
    assert script.texts() == ["One", "Reply 1", "Two"]

    for text, key in (("Never mind", "Escape"), ("Uno", "Enter")):
        expect(page.locator(".user .text").first).to_have_text("One")
        press(page.locator(".user").first, "Edit")
        page.fill("#log textarea", text)
        page.keyboard.press(key)
    expect_chat(page, "Uno", "Reply 5")
    page.get_by_role("link", name="One (before an edit)").press("Enter")
    expect_chat(page, "One", "Reply 1", "Two", "Reply 4")


def test_escape_closes_each_panel_on_a_phone(server, page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    press(page, "Settings")
    expect(page.locator("#settings")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator("#settings")).to_be_hidden()
    press(page, "Chats")
    press(page, "Plugins")
    expect(page.locator("#plugins")).to_contain_text(re.compile(r"modelbay-llama \S+: ok"))
    for panel in ("#plugins", "#sidebar"):
        expect(page.locator(panel)).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator(panel)).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_two_tabs_lose_nothing(script, page):
    script.open()
    say(page, "One")
    wait_until_saved(page)
    other = page.context.new_page()
    other.goto(page.url)
    say(page, "Two")
    expect_chat(other, "One", "Reply 1", "Two", "Reply 2")

    script.hold_next()
    send(page, "Here")
    route = script.take_held()
    expect(other.locator(".user")).to_have_count(3)
    say(other, "There")
    wait_until_saved(other)
    route.fulfill(body=stream("Late"))
    expect(page.locator("#notice")).to_contain_text("Both versions are kept")
    expect(other.locator("#chats a")).to_have_text(["One (copy)", "One"])
    last = [ChatFile(export(tab)).read().turns[-1] for tab in (page, other)]
    assert [(turn.text, turn.answer) for turn in last] == [("Here", "Late"), ("There", "Reply 4")]
    other.close()


def test_a_chat_that_finds_the_storage_full_says_so_and_is_kept(script, page):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": script.url, "quotaSize": 1})
    script.open()
    say(page, "Precious")
    expect(page.locator("#unsaved")).to_contain_text("is not saved: the browser's storage is full")
    press(page, "New chat")
    assert ChatFile(export(page, "#unsaved")).read().turns[0].answer == "Reply 1"
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": script.url})
    press(page, "Save again")
    expect(page.locator("#unsaved")).to_be_hidden()
    page.reload()
    page.get_by_role("link", name="Precious").press("Enter")
    expect_chat(page, "Precious", "Reply 1")


def test_the_markdown_route_refuses_or_passes_over_what_is_too_much(server):
    def render(texts):
        return httpx.post(f"{server.url}/markdown", content=json.dumps({"texts": texts}))

    swelling = f"[a]: http://localhost/{'a' * 50_000}\n\n" + "[a] " * 100
    texts = ["a" * (MAX_CHARACTERS + 1), swelling, "*\ud800x*"]
    assert render(texts).json()["html"] == [None, None, "<p><em>?x</em></p>\n"]
    for wrong in ("text", [1], [""] * (MAX_TEXTS + 1)):
        assert render(wrong).json()["error"]["param"] == "texts"
