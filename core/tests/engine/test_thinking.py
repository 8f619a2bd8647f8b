"""Thinking, stop strings and the fields that shape a reply, with a scripted model."""

import json

import pytest
from click.testing import CliRunner
from reply_templates import END, tokenizer_with
from scripted import write_scripted

import modelbay
from modelbay.cli import main
from modelbay.cli.conversation import ChatSession
from modelbay.engine.api.prompt import Chat
from modelbay.fields import Fields
from modelbay.plugin import Conversation as Format
from modelbay.text.encoding import PromptLimit
from modelbay.text.tokenizer import Tokenizer

THOUGHT = ["<think>", "\nOne.", " Two.", "\n", "</think>", "\n\n"]
CALL = [
    "<tool_call>",
    '\n{"name": "clock",',
    ' "arguments": {"zone"',
    ': "UTC"}}\n',
    "</tool_call>",
]
HEADER = ["<|channel|>", "analysis", "<|message|>", " Two.", "<|end|>", "<|start|>", "assistant"]
CUES = {
    "(call)": [*THOUGHT, *CALL, END],
    "(draft)": ["<think>", *CALL, "</think>", "Four.", END],
    "(opened)": [*THOUGHT[1:], "Four.", END],
    "(unfinished)": ["<think>", "\nOne.", END],
    "(plain)": ["Four.", "<|im_start|>", " Five.", END],
    "(overshoot)": ["<think>", "\nOne.", "</thi", "nk>Well", END],
    "(channels)": [*HEADER, "<|channel|>", "final", "<|message|>", "Four.", END],
    "(code)": ["Four.", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", END],
}
ZONE = {"properties": {"zone": {"const": "UTC"}}, "required": ["zone"]}
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": ZONE}}]
TRUE = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": {"ok": True}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    reply = [*THOUGHT, "Four.", " Five.", END]
    return write_scripted(tmp_path_factory.mktemp("thinker"), reply, cues=CUES)


@pytest.fixture(scope="module")
def thinker(folder):
    with modelbay.Engine(folder, quantization="q0f32", context_window_size=1024) as engine:
        yield engine


def use(engine, monkeypatch, template):
    monkeypatch.setattr(engine._model, "tokenizer", tokenizer_with(template, engine.tokenizer))


def ask(engine, cue="Go", **fields):
    """The thinking, the text, the calls and the finish reason, which a stream must agree on."""
    fields = {"messages": [{"role": "user", "content": cue}], "max_tokens": 80} | fields
    (choice,) = engine.chat.completions.create(**fields).choices
    message = choice.message
    calls = [[call.function.name, call.function.arguments] for call in message.tool_calls or ()]
    whole = [message.reasoning_content or "", message.content or "", calls, choice.finish_reason]
    assert message.reasoning == message.reasoning_content
    streamed = ["", "", [], None]
    for chunk in engine.chat.completions.create(stream=True, **fields):
        delta, streamed[3] = chunk.choices[0].delta, chunk.choices[0].finish_reason
        streamed[0] += delta.reasoning_content or ""
        streamed[1] += delta.content or ""
        for call in delta.tool_calls or ():
            streamed[2] += [[call.function.name, ""]] if call.id else []
            streamed[2][call.index][1] += call.function.arguments
    assert streamed == whole
    return tuple(whole)


def prompt(tokenizer, messages, **fields):
    chat = Chat.read(Fields({"messages": messages, **fields}))
    return tokenizer.decode(chat.encode(tokenizer, None, PromptLimit(9999, ""))[0])


def test_thinking_comes_apart_and_is_counted(thinker):
    assert ask(thinker) == ("One. Two.", "Four. Five.", [], "stop")
    assert ask(thinker, max_tokens=2) == ("One.", "", [], "length")
    usage = thinker.chat.completions.create(messages=[{"role": "user", "content": "Go"}], n=2).usage
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (18, 10)


def test_only_a_call_after_the_thinking_is_one(thinker):
    called = ("One. Two.", "", [["clock", '{"zone": "UTC"}']], "tool_calls")
    assert ask(thinker, "(call)", tools=TOOLS) == called
    assert ask(thinker, "(draft)", tools=TOOLS) == ("".join(CALL), "Four.", [], "stop")
    assert ask(thinker, "(draft)", tools=TOOLS, tool_choice={"name": "clock"})[1:] == called[1:]
    assert ask(thinker, "(call)", tools=TOOLS, max_tokens=9)[1:] == (
        "".join(CALL[:3]),
        [],
        "length",
    )


def test_a_schema_binds_after_the_thinking(thinker, monkeypatch):
    for cue, thinking in [
        ("Go", "One. Two."),
        ("(plain)", ""),
        ("(unfinished)", "One."),
        ("(overshoot)", "One."),
    ]:
        assert ask(thinker, cue, response_format=TRUE) == (thinking, '{"ok": true}', [], "stop")
    assert ask(thinker, regex=" <think>a")[:2] == ("One. Two.", " <think>a")
    use(thinker, monkeypatch, "xml")
    assert ask(thinker, "(opened)")[:2] == ("One. Two.", "Four.")
    assert ask(thinker, "(opened)", response_format=TRUE)[:2] == ("One. Two.", '{"ok": true}')
    switched_off = {"chat_template_kwargs": {"enable_thinking": False}, "response_format": TRUE}
    assert ask(thinker, **switched_off)[:2] == ("", '{"ok": true}')


def test_a_schema_or_a_call_binds_in_its_own_channel(thinker, monkeypatch):
    use(thinker, monkeypatch, "channels")
    assert ask(thinker, "(channels)") == ("Two.", "Four.", [], "stop")
    for cue, thinking in (("(channels)", "Two."), ("(plain)", "")):
        assert ask(thinker, cue, response_format=TRUE) == (thinking, '{"ok": true}', [], "stop")
        forced = ask(thinker, cue, tools=TOOLS, tool_choice="required")
        assert forced == (thinking, "", [["clock", '{"zone": "UTC"}']], "tool_calls")
    assert ask(thinker, "(channels)", thinking_token_budget=0, regex="ab")[:2] == ("", "ab")


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({"thinking_token_budget": 1}, "One."),
        ({"thinking_token_budget": 0}, ""),
        ({"reasoning_effort": "none"}, ""),
        ({"thinking_token_budget": 9, "reasoning_effort": "high"}, "One. Two."),
    ],
)
def test_thinking_ends_at_its_budget(thinker, fields, thinking):
    thought, text, _, _ = ask(thinker, **fields)
    assert (thought, bool(text)) == (thinking, True)
    assert ask(thinker, response_format=TRUE, **fields)[:2] == (thinking, '{"ok": true}')


def test_a_stop_string_is_for_the_answer_unless_it_is_a_mark(thinker):
    assert ask(thinker, stop=["\n", "."]) == ("One. Two.", "Four", [], "stop")
    assert ask(thinker, stop="</think>") == ("One. Two.", "", [], "stop")
    assert ask(thinker, "(plain)", stop="<|im_start|>")[1] == "Four."
    assert ask(thinker, "(plain)", stop="<|im_start|>user")[1] == "Four. Five."
    assert ask(thinker, "(plain)", skip_special_tokens=False)[1] == "Four.<|im_start|> Five."
    assert ask(thinker, "(plain)", stop=".", min_tokens=1)[1] == "Four. Five"
    start = thinker.tokenizer.encode("<|im_start|>", False)
    for fields, reason in [
        ({"stop": "ve"}, "ve"),
        ({"stop_token_ids": start}, start[0]),
        ({}, None),
    ]:
        (choice,) = thinker.completions.create(prompt="(plain)\n\n\n", **fields).choices
        assert choice.stop_reason == reason


def test_min_tokens_keeps_a_reply_going(thinker):
    reply = thinker.completions.create(prompt="(plain)\n\n\n", min_tokens=7, max_tokens=7)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (7, "length")


def test_the_template_gets_its_variables(engine):
    template = (
        "{{ raise_exception('No') if reasoning_effort == 'medium' }}"
        "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }} {{ persona }}"
    )
    tokenizer, chat = tokenizer_with(template, engine.tokenizer), [{"role": "user", "content": "a"}]
    for effort, text in {
        "none": "False none",
        "minimal": "True low",
        "medium": "True high",
    }.items():
        assert prompt(tokenizer, chat, reasoning_effort=effort) == f"a {text} "
    variables = {"enable_thinking": False, "persona": END}
    fields = Fields(
        {"messages": chat, "reasoning_effort": "low", "chat_template_kwargs": variables}
    )
    ids, _ = Chat.read(fields).encode(tokenizer, None, PromptLimit(9999, ""))
    assert tokenizer.decode(ids, skip_special_tokens=True) == f"a False low {END}"


def test_a_prompt_can_end_inside_or_after_the_last_message(thinker):
    parts = [{"type": "text", "text": text} for text in ("Two", "parts")]
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "content": "So "}]
    tokenizer = thinker.tokenizer
    assert prompt(tokenizer, chat, continue_final_message=True) == (
        "<|im_start|>user\nTwo\nparts<|im_end|>\n<|im_start|>assistant\nSo "
    )
    assert prompt(tokenizer, chat, add_generation_prompt=False).endswith("So <|im_end|>\n")

    def render(messages, _):
        return [i for each in messages for i in tokenizer.encode(f"[{each['content']}]", False)]

    own = Tokenizer(tokenizer._vocabulary, Format(render=render), [END])
    assert prompt(own, chat, continue_final_message=True) == "[Two\nparts][So "
    with pytest.raises(modelbay.RequestError, match="always opens a reply"):
        prompt(own, chat, add_generation_prompt=False)
    begun = [{"role": "user", "content": "(opened)"}, {"role": "assistant", "content": "<think>So"}]
    assert ask(thinker, messages=begun, continue_final_message=True)[:2] == ("One. Two.", "Four.")


def test_a_prompt_is_cut_only_on_request(engine):
    def tokens(create, **fields):
        return create(stream=True, max_tokens=4, **fields)._jobs[0].sequence.tokens

    long = "ab" * 1000 + "end"
    ids = engine.tokenizer.encode(long)
    assert tokens(engine.completions.create, prompt=long, truncate_prompt_tokens=5) == ids[-5:]
    chat = [{"role": "user", "content": long}]
    cut = tokens(engine.chat.completions.create, messages=chat, truncate_prompt_tokens=-1)
    assert cut == engine.tokenizer.apply_chat_template(chat)[-1020:]
    first = engine.embeddings.create(input=long, truncate_prompt_tokens=5).data
    assert first == engine.embeddings.create(input=ids[:5]).data


def test_a_suffix_is_filled_up_to(thinker, engine):
    fields = {"prompt": "(code) <|fim_middle|>", "suffix": "{prefix}"}
    tokens = thinker.completions.create(stream=True, **fields)._jobs[0].sequence.tokens
    tokenizer = thinker.tokenizer
    assert tokenizer.decode(tokens) == (
        "<|fim_prefix|>(code) <|fim_middle|><|fim_suffix|>{prefix}<|fim_middle|>"
    )
    assert tokens.count(tokens[-1]) == 1
    reply = thinker.completions.create(**fields)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("Four.", 2)
    with pytest.raises(modelbay.RequestError, match="no marks for filling in the middle"):
        engine.completions.create(**fields)


def test_hints_change_nothing(thinker):
    prediction = {"type": "content", "content": "Six."}
    assert ask(thinker, prediction=prediction, cache_prompt=False, verbosity="low") == ask(thinker)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "utmost"},
        {"thinking_token_budget": -2},
        {"chat_template_kwargs": {"messages": []}},
        {"chat_template_kwargs": "think"},
        {"add_generation_prompt": True, "continue_final_message": True},
        {"min_tokens": 81},
        {"truncate_prompt_tokens": 0},
    ],
)
def test_bad_fields_are_named(thinker, fields):
    with pytest.raises(modelbay.RequestError, match=next(iter(fields))):
        ask(thinker, **fields)


def test_the_terminal_keeps_thinking_out_of_the_answer(folder, thinker, capsys):
    arguments = ["run", str(folder), "Go", "-q", "q0f32"]
    done = CliRunner().invoke(main, arguments)
    assert (done.stdout, "One. Two." in done.stderr) == ("Four. Five.\n", True)
    done = CliRunner().invoke(
        main, [*arguments, "--reasoning-effort", "none", "--json", "--max-tokens", "9"]
    )
    assert json.loads(done.stdout)["choices"][0]["message"]["reasoning_content"] is None
    conversation = ChatSession(thinker, None, {})
    conversation.handle("Go")
    assert capsys.readouterr().out == "Four. Five.\n"
    said = {"role": "assistant", "content": "Four. Five.", "reasoning_content": "One. Two."}
    assert conversation._turns[-1] == said
    conversation.handle("/set reasoning_effort=utmost")
    assert "reasoning_effort must be one of" in capsys.readouterr().err
