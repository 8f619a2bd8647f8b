"""A small chat template for each way in which models mark their thinking and their calls."""

from modelbay.plugin import Conversation
from modelbay.text.template import JinjaTemplate
from modelbay.text.tokenizer import Tokenizer

END = "<|im_end|>"
_JSON = "{{ f.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_BARE_KEYS = (
    "{% macro bare(v) %}{% if v is string %}QUOTE{{ v }}QUOTE{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ bare(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for i in v %}{{ bare(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _each(body, between="", before="", after=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}"
    return f"{before}{loop}{body}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{after}"


def _pairs(body):
    return "{% for k, v in f.arguments.items() %}" + body + "{% endfor %}"


def _thought(start, end, key="reasoning_content"):
    return f"{{% if m.{key} %}}{{{{ {start!r} + m.{key} + {end!r} }}}}{{% endif %}}"


_THINK = _thought("<think>\n", "\n</think>\n\n")


def _template(calls, thought=_THINK, reply="", text=None):
    text = text or "{{ m.content }}"
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + thought + text
        + "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + reply + "{% endif %}"
    )  # fmt: skip


_NINE = "{{ raise_exception('Bad id') if c.id | length != 9 }}"
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}{% endif %}"
)
_CHANNELS = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{{ raise_exception('Not both') if m.thinking and m.content and m.tool_calls }}"
    + _thought("<|start|>assistant<|channel|>analysis<|message|>", "<|end|>", "thinking")
    + "{% if m.content %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant "
    "to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON + END + "{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)  # fmt: skip

TEMPLATES = {
    "object": _template(_each("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")),
    "bare object": _template(
        '{% set f = m.tool_calls[0].function %}'
        '{"name": "{{ f.name }}", "parameters": ' + _JSON + "}",
        thought="",
    ),
    "array": _template(
        _each(
            _NINE + '{"name": "{{ f.name }}", "arguments": ' + _JSON + ', "id": "{{ c.id }}"}',
            ", ", "[TOOL_CALLS][", "]",
        ),
        thought="",
    ),
    "name and id": _template(
        _each("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON), thought="", text=_PARTS
    ),
    "section": _template(
        _each("<｜call｜>{{ f.name }}<s>" + _JSON + "<｜/call｜>", "", "<｜all｜>", "<｜/all｜>")
    ),
    "xml": _template(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _pairs("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        reply="{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
    ),
    "typed xml": _template(
        _each(
            '<invoke name="{{ f.name }}">\n'
            + _pairs('<arg name="{{ k }}" text="{{ v is string }}">' + _VALUE + "</arg>\n")
            + "</invoke>",
            "\n", "<calls>\n", "\n</calls>",
        )
    ),
    "keys": _template(
        _each(
            "<tool_call>{{ f.name }}"
            + _pairs("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        _thought("<think>", "</think>", "reasoning"),
    ),
    "braces": _BARE_KEYS.replace("QUOTE", '<|"|>') + _template(
        _each("<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>"),
        _thought("<|channel>thought\n", "\n<channel|>"),
    ),
    "braces and a control token": _BARE_KEYS.replace("QUOTE", "<s>") + _template(
        _each("<|im_start|>call:{{ f.name }}{{ bare(f.arguments) }}"), thought=""
    ),
    "python": _template(
        _each(
            "{{ f.name }}("
            + _pairs("{{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}")
            + ")",
            ", ", "<|tool_call_start|>[", "]<|tool_call_end|>",
        ),
        _thought("<think>", "</think>", "thinking"),
    ),
    "channels": _CHANNELS,
}  # fmt: skip


def tokenizer_with(template, like, **conversation):
    """The vocabulary of the tokenizer `like`, with another chat template."""
    render = JinjaTemplate({"default": TEMPLATES.get(template, template)}, {})
    return Tokenizer(like._vocabulary, Conversation(render=render, **conversation), [END])
