"""Seeded nonsense for the fuzzers: damage to sound input, and requests, schemas and grammars."""

import copy
import json

ODD = [
    *(None, True, False, 0, -1, 1, 3, 7, 64, 0.5, 1e-320, 2**31, 2**39, 2**64, 1e308, 10**400),
    *(float("nan"), float("inf"), "", "x", "-1", "../x", "\0", "\ud800", "²", "x" * 5000),
    *([], [None], [0], [[1]], ["x"], [1, 2, 3], [2**39, 2**39], [{}], {}, {"x": 1}, {"": {}}),
]
ODD_TEXTS = [odd for odd in ODD if isinstance(odd, str)]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damaged(values, chance):
    """A copy in which one value is missing, renamed, taken from elsewhere, or odd."""
    values = copy.deepcopy(values)
    if not (found := list(places(values))):
        return values
    (parent, key), (other, other_key) = chance.choice(found), chance.choice(found)
    match chance.randrange(10):
        case 0:
            del parent[key]
        case 1:
            parent[key] = copy.deepcopy(other[other_key])
        case 2 if isinstance(parent, dict):
            parent[chance.choice(ODD_TEXTS)] = parent.pop(key)
        case _:
            parent[key] = copy.deepcopy(chance.choice(ODD))
    return values


def damaged_json(data, chance):
    return json.dumps(damaged(json.loads(data), chance)).encode()


def damaged_bytes(data, chance):
    at = chance.randrange(min(len(data), chance.choice([40, 4000])))
    inserted = chance.choice([b"", b"\n", b" ", b"-", b"9" * 30, chance.randbytes(1)])
    return data[:at] + inserted + data[at + chance.choice([0, 1, 1, 20, len(data)]) :]


def size(chance):
    """Mostly small, and now and then large enough to reach a limit."""
    return chance.choices([0, 1, 2, 3, 10, 100, 3000, 40000], [4, 30, 30, 20, 10, 4, 1, 1])[0]


def regex(chance, depth=0):
    atoms = ["a", "b", ".", "[a-z]", "[^a]", r"\d", r"\w", r"\s", r"\p{L}", "é", "😀", r"\xff", "^"]
    atoms += ["$", r"\b", "(?i)k", "(?s:.)", r"\x00"]
    if depth > 3 or chance.random() < 0.3:
        return chance.choice(atoms)
    one, other = regex(chance, depth + 1), regex(chance, depth + 1)
    match chance.randrange(6):
        case 0:
            return f"({one}|{other})"
        case 1:
            return f"({one}){chance.choice('*+?')}"
        case 2:
            return f"({one}){{{size(chance)},{chance.choice(['', size(chance), 10**9])}}}"
        case 3:
            piece = f"({one}){chance.choice(['', '?', '*'])}"
            return piece * min(size(chance), 200_000 // len(piece))
    return one + other


def rules(chance):
    """A grammar in Lark or in GBNF. Its rules may be ambiguous, recursive or a long chain."""
    lark, count = chance.random() < 0.5, min(size(chance), 3000) + 1

    def term(number):
        choices = ['"a"', '"bc"', '""', f"r{(number + 1) % count}", f"r{chance.randrange(count)}"]
        if not lark:
            choices += ["[a-z]", "[^x]"]
        elif count < 20:
            choices += [f"/{regex(chance, 2)}/", "<[258]>", "<[0-400]>", "<|im_end|>", "T"]
        repeat = chance.choices(["", "*", "+", "?", f"{{{size(chance)}}}"], [12, 1, 1, 1, 1])[0]
        return chance.choice(choices) + repeat

    def body(number):
        options = (" ".join(term(number) for _ in range(chance.randint(1, 3))) for _ in range(2))
        return " | ".join([*options, '"z"'][: chance.randint(1, 3)])

    start, means = ("start", ":") if lark else ("root", " ::=")
    lines = [f"{start}{means} r0", *(f"r{i}{means} {body(i)}" for i in range(count))]
    if lark:
        lines.append(f"T: /{regex(chance, 2)}/ {chance.choice(['', '&', '& ~', '|'])} /[a-k]+/")
    return "\n".join(lines)


def schema(chance, depth=0, names=()):
    if depth == 0:
        names = [f"d{i}" for i in range(min(size(chance), 1500))]
        inner = 2 if len(names) < 20 else 3
        definitions = {name: schema(chance, inner, names) for name in names}
        return schema(chance, 1, names) | {"$defs": definitions}

    def some():
        return [schema(chance, depth + 1, names) for _ in range(chance.randint(1, 3))]

    bound = chance.choice([0, 1, -7, 0.1, 1e-9, 2**53, 2**63, 1e300])
    match chance.randrange(6 if depth > 2 else 10):
        case 0:
            return {"$ref": f"#/$defs/{chance.choice(names)}" if names else "#"}
        case 1:
            key = chance.choice(["minimum", "maximum", "exclusiveMinimum", "multipleOf"])
            return {"type": chance.choice(["integer", "number"]), key: bound}
        case 2:
            return {"type": "string", chance.choice(["minLength", "maxLength"]): size(chance)}
        case 3:
            return {"type": "string", "pattern": regex(chance, depth)}
        case 4:
            return {"type": "string", "format": chance.choice(["date", "uuid", "email", "uri"])}
        case 5:
            return {"enum": chance.sample([None, 1, 2.5, "a", "é", '"', [1], {"a": {}}], 3)}
        case 6:
            return {chance.choice(["anyOf", "oneOf", "allOf"]): some()}
        case 7:
            key = chance.choice(["minItems", "maxItems"])
            return {"type": "array", "prefixItems": some(), "items": some()[0], key: size(chance)}
    properties = {f"p{number}": each for number, each in enumerate(some())}
    more = chance.choice([False, True, some()[0]])
    return {"properties": properties, "required": ["p0"], "additionalProperties": more}


def structure(chance):
    """The fields of a request whose reply has a fixed form."""
    match chance.randrange(4):
        case 0:
            fields = {"regex": regex(chance)}
        case 1:
            fields = {"grammar": rules(chance)}
        case _:
            given = schema(chance) if chance.random() < 0.7 else damaged(schema(chance), chance)
            return {"response_format": {"type": "json_object", "schema": given}}
    if chance.random() < 0.2:
        for name, text in fields.items():
            fields[name] = damaged_bytes(text.encode() or b"a", chance).decode(errors="replace")
    return fields


_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": _PARAMETERS, "strict": True}}
]
_ASK = [{"role": "user", "content": "Hi"}]
_HISTORY = [
    {"role": "system", "content": [{"type": "text", "text": "Be <|im_end|> brief."}]},
    {"role": "user", "content": "Hi", "name": "a"},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
]
_PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
_EVERY_CALL = {"user": "a", "cache_salt": "b", "priority": 1, "metadata": {"a": "b"}}
_SAMPLING = _EVERY_CALL | {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "n": 2,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.1,
    "logit_bias": {"65": 2},
    "stop": ["a", "bc"],
    "stop_token_ids": [66],
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
    "return_token_ids": True,
    "jump_forward": False,
    "regex": "[a-c]{3}é",
}
_ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
    {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": "data:,"}],
    },
    {"type": "web_search_call"},
]
_FLAT_TOOLS = [
    {"type": "function", "name": "f", "parameters": _PARAMETERS},
    {
        "type": "namespace",
        "name": "n",
        "tools": [{"type": "custom", "name": "g", "format": {"definition": "a"}}],
    },
    {"type": "web_search"},
]
_RESPONSES = [
    {"input": "Hi", "instructions": "Be brief.", "text": {"format": {"type": "json_object"}}},
    {"input": _ITEMS, "tools": _FLAT_TOOLS, "reasoning": {"effort": "low"}},
    {"input": _ASK, "tools": _FLAT_TOOLS, "tool_choice": {"type": "function", "name": "f"}},
    {
        "input": "Hi",
        "tools": _FLAT_TOOLS,
        "tool_choice": {"type": "allowed_tools", "tools": _FLAT_TOOLS[:1]},
    },
    {"input": [{"type": "item_reference", "id": "a"}], "previous_response_id": None},
    {"input": _ASK * 50, "truncation": "auto"},
]
_DOCUMENT = {"type": "document", "title": "a", "source": {"type": "text", "data": "b"}}
_BLOCKS = [
    {"role": "user", "content": [_DOCUMENT, {"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": [_DOCUMENT]}],
    },
]
_MESSAGES = [
    {"messages": _ASK, "system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 2}},
    {"messages": [*_ASK, {"role": "assistant", "content": "Well"}]},
    {
        "messages": _BLOCKS,
        "tools": [{"name": "f", "input_schema": _PARAMETERS}],
        "tool_choice": {"type": "any"},
    },
    {"messages": _ASK, "output_config": {"format": {"type": "json_schema", "schema": _PARAMETERS}}},
]
_OLLAMA = {"stream": False, "keep_alive": "5m", "think": True, "format": "json", "logprobs": True}
_OPTIONS = {"num_predict": 6, "seed": 1, "repeat_penalty": 1.1, "repeat_last_n": 8, "stop": ["a"]}
# route: (what is always given, of which one is chosen; what may be given)
REQUESTS = {
    "/v1/chat/completions": (
        [
            *({"messages": messages} for messages in (_ASK, _HISTORY, _PICTURE)),
            {"messages": _ASK, "logprobs": True, "top_logprobs": 2},
            {"messages": _ASK, "tools": _TOOLS, "tool_choice": "required"},
            {"messages": _HISTORY, "tools": _TOOLS, "parallel_tool_calls": False},
            {"messages": _ASK, "tools": _TOOLS, "tool_choice": {"function": {"name": "f"}}},
            {
                "messages": _ASK,
                "response_format": {"type": "json_schema", "json_schema": {"schema": _PARAMETERS}},
            },
        ],
        _SAMPLING,
    ),
    "/v1/completions": (
        [{"prompt": prompt} for prompt in ("Hi é", [1, 2], ["a", "b"], [[1], [258, 299]])],
        _SAMPLING | {"echo": True, "logprobs": 2, "suffix": "", "best_of": 1},
    ),
    "/v1/embeddings": (
        [{"input": given} for given in ("Hi", [1, 2], ["a", "b"])],
        _EVERY_CALL | {"dimensions": 4, "encoding_format": "base64"},
    ),
    "/tokenize": (
        [{"prompt": "Hi"}, {"content": "Hi"}, {"messages": _HISTORY, "tools": _TOOLS}],
        {"add_special_tokens": False},
    ),
    "/v1/responses": (
        [form | {"max_output_tokens": 6} for form in _RESPONSES],
        _EVERY_CALL
        | {"stream": True, "store": False, "top_logprobs": 2, "include": ["a"], "temperature": 1},
    ),
    "/v1/responses/input_tokens": (_RESPONSES, {}),
    "/v1/messages": (
        [form | {"max_tokens": 6} for form in _MESSAGES],
        {"stream": True, "stop_sequences": ["a"], "metadata": {"user_id": "a"}, "top_k": 5},
    ),
    "/v1/messages/count_tokens": (_MESSAGES, {}),
    "/api/chat": (
        [{"messages": m, "tools": _TOOLS, "options": _OPTIONS} for m in (_ASK, _HISTORY[1:], [])],
        _OLLAMA | {"truncate": True},
    ),
    "/api/generate": (
        [{"prompt": "Hi", "options": _OPTIONS, "raw": raw} for raw in (False, True)],
        _OLLAMA | {"system": "Be brief.", "suffix": "a", "images": ["AA"]},
    ),
    "/api/embed": ([{"input": ["a", "b"]}], {"truncate": True, "dimensions": 4, "keep_alive": 0}),
    "/api/embeddings": ([{"prompt": "Hi"}], {"options": _OPTIONS}),
    "/api/show": ([{"model": "a"}], {"verbose": True}),
    "/detokenize": ([{"tokens": [72, 200, 258, 299]}], {"skip_special_tokens": True}),
}


def request(route, chance):
    """A sound request with up to three faults. Its reply is short, whatever they are."""
    forms, optional = REQUESTS[route]
    fields = chance.choice(forms) | {k: v for k, v in optional.items() if chance.random() < 0.2}
    if "completions" in route:
        fields["max_tokens"] = 6
    for _ in range(chance.choice([0, 1, 1, 1, 2, 3])):
        fields = damaged(fields, chance)
    if "completions" in route and fields.get("max_tokens") in (None, -1, 2**31, 2**39, 2**64):
        fields.pop("n", None)
    return fields
