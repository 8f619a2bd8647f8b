"""Every message's text reaches the model."""

import random

import pytest
import tiny

import modelbay
from modelbay.engine.api import limits
from modelbay.engine.api.prompt import Chat
from modelbay.fields import Fields
from modelbay.text.encoding import PromptLimit


def each(body, which="messages"):
    return "{% for m in " + which + " %}" + body + "{% endfor %}"


TURN = "[{{ m.role }}]{{ m.content }}"
REFUSE = "{{ raise_exception('No') }}"
CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
SYSTEM_LAST = each(
    "[{{ m.role }}]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}",
    "messages if m.role != 'system'",
)
TEMPLATES = {
    "skips system": each(TURN, "messages if m.role in ('user', 'assistant')"),
    "refuses system": each("{% if m.role == 'system' %}" + REFUSE + "{% endif %}" + TURN),
    "first system only": each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
    "alternates": each(
        "{% if (m.role == 'user') != loop.index0 is even %}" + REFUSE + "{% endif %}" + TURN
    ),
    "system with the last turn": SYSTEM_LAST,
    "last message only": "{{ messages[-1].content }}",
    "no text beside calls": "{{ tools | tojson }}"
    + each("{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
    "parts only": each("{% for part in m.content %}{{ part.text }}{% endfor %}"),
}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}


def prompt(tokenizer, messages):
    parts, _ = Chat.read(Fields({"messages": messages})).encode(
        tokenizer, None, PromptLimit(9999, "")
    )
    return tokenizer.decode(parts)


def with_template(model, tmp_path, text):
    (tmp_path / "t.jinja").write_text(text)
    return modelbay.load_tokenizer(model, conv_template=str(tmp_path / "t.jinja"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_text_arrives_once(tiny_llama, tmp_path, name):
    tokenizer, rng = with_template(tiny_llama, tmp_path, TEMPLATES[name]), random.Random(0)
    for _ in range(25):
        roles = rng.choices(["system", "user", "assistant", "call"], k=rng.randint(0, 5))
        messages = []
        for role in ["system"] * rng.randint(0, 2) + ["user", *roles, "user"]:
            called = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool"}]
            messages += called if role == "call" else [{"role": role}]
        messages = [m | {"content": f"(text {i})"} for i, m in enumerate(messages)]
        text = prompt(tokenizer, messages)
        assert [text.count(m["content"]) for m in messages] == [1] * len(messages)


def test_a_system_text_opens_the_users_turn_but_only_in_a_request(tiny_llama, tmp_path):
    tokenizer = with_template(tiny_llama, tmp_path, TEMPLATES["skips system"])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert prompt(tokenizer, messages) == "[user]Be brief.\n\nHi"
    assert tokenizer.apply_chat_template(messages, tokenize=False) == "[user]Hi"


def test_a_template_that_shows_no_text_is_refused(tiny_llama, tmp_path):
    with pytest.raises(modelbay.RequestError, match="leaves out the text of a user message"):
        prompt(with_template(tiny_llama, tmp_path, "Hello"), [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("template", [tiny.TEMPLATE, SYSTEM_LAST, TEMPLATES["skips system"]])
def test_the_system_prompt_stays_in_a_sliding_window(tiny_llama, tmp_path, template):
    (tmp_path / "t.jinja").write_text(template)
    options = {"sliding_window_size": 128, "conv_template": str(tmp_path / "t.jinja")}
    with modelbay.Engine(tiny_llama, quantization="q8", **options) as engine:

        def window(system, text):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
            stream = engine.chat.completions.create(
                messages=messages, max_tokens=70, ignore_eos=True, stream=True
            )
            list(stream)
            return engine.tokenizer.decode(stream._jobs[0].sequence.tokens)

        assert "Answer only in French." in window("Answer only in French.", "long " * 90)
        assert "x" * 95 in window("x" * 95, "Hi")
        with pytest.raises(modelbay.RequestError, match="Shorten the system prompt"):
            window("x" * 110, "long " * 90)
        with pytest.raises(modelbay.RequestError, match="more than 524,288 tokens"):
            engine.completions.create(prompt=[1] * 600_000)


def test_the_system_prompt_is_kept_where_tools_come_with_the_last_turn(tiny_llama, tmp_path):
    body = "{{ tools | tojson if loop.last }}"
    body += "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    template = each(body + TURN + CALLS, "messages if m.role != 'system'")
    tokenizer = with_template(tiny_llama, tmp_path, template)
    roles = ("system", "user", "assistant", "user")
    chat = Chat([{"role": role, "content": f"({role})"} for role in roles], [])
    tools = [{"type": "function", "function": {"name": "f"}}]
    parts, kept = chat.encode(tokenizer, tools, PromptLimit(9999, ""), system_first=True)
    assert tokenizer.decode(parts[:kept]) == "[user](system)"


def test_a_requests_size_is_bounded(engine, monkeypatch):
    huge = "lorem ipsum 12 " * 500_000
    for text, words in ((huge, "1,024 tokens"), (huge * 2, "characters")):
        for create, fields in (
            (engine.chat.completions.create, {"messages": [{"role": "user", "content": text}]}),
            (engine.completions.create, {"prompt": text}),
            (engine.embeddings.create, {"input": [text]}),
        ):
            with pytest.raises(modelbay.RequestError, match=words) as caught:
                create(**fields)
            assert caught.value.code == "context_length_exceeded"
    monkeypatch.setattr(limits, "MAX_REQUEST_TOKENS", 2000)
    with pytest.raises(modelbay.RequestError, match="times n, may have up to 2,000"):
        engine.completions.create(prompt=["a" * 300] * 2, n=4)
    with pytest.raises(modelbay.RequestError, match="times n, may have up to 2,000"):
        engine.chat.completions.create(messages=[{"role": "user", "content": "a" * 300}], n=8)
