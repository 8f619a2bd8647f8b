"""A scripted model for tests of the server's APIs, and ways to look at their raw replies."""

import json

import httpx
from scripted import END, write_scripted

KEY, OTHER_KEY = "first-key", "second-key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "For a city.", "parameters": CITY}
LONG = '{"text": "' + "long " * 40

_THINKING = ["<think>", "Let me", " see.", "</think>"]
_CALL = [
    "<tool_call>",
    '\n{"name": "weather",',
    ' "arguments": {"city": "Ro',
    'me"}}\n',
    "</tool_call>",
]
_OSLO = ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>"]


def _call(name, arguments):
    return [
        "<tool_call>",
        f'\n{{"name": "{name}", "arguments": {arguments}}}\n',
        "</tool_call>",
        END,
    ]


_CUES = {
    "(think)": [*_THINKING, "Four.", END],
    "(json)": ['{"ok": true}', END],
    "weather": [*_THINKING, *_CALL, END],
    "(two calls)": ["I will look.", *_CALL, "\n", *_OSLO, END],
    "(long call)": [
        "<tool_call>",
        f'\n{{"name": "weather", "arguments": {LONG}',
        '"}}\n',
        "</tool_call>",
        END,
    ],
    "(custom)": _call("patch", '{"input": "a\\nb"}'),
    "(namespace)": _call("maps__find", "{}"),
    "<tool_response>": ["It is", " sunny.", END],
}


def write_assistant(folder):
    """It says "Hello there, friend.", unless the prompt holds one of the cues."""
    return write_scripted(folder, ["Hello", " there,", " friend.", END], cues=_CUES)


def post(server, path, key=KEY, **body):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.post(server.url + path, content=json.dumps(body), headers=headers, timeout=120)


def events(text):
    """Those of a stream. Each must be named by its type."""
    found = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        if not event.startswith(":"):
            name, data = event.split("\n")
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


def chat_tokens(server, messages, **fields):
    """The length of the prompt that the chat route makes. A token is a byte, so it tells much."""
    reply = post(server, "/v1/chat/completions", messages=messages, max_tokens=0, **fields)
    return reply.json()["usage"]["prompt_tokens"]


def weather_chat(result="sun"):
    """A turn with a call and its result, in the chat route's form."""
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rome?"},
        {"role": "assistant", "reasoning_content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]
