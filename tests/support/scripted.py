"""A one-block Llama whose weights make it say given replies. Run it in `q0f32`.

Two attention heads copy the two tokens before the current one, and a third finds the prompt's cue.
Each unit of the MLP knows one such context, and writes the token that follows it. All these models
have one shape, so they share a compiled library.
"""

import re
from pathlib import Path

import numpy as np
import tiny
import tokenizers
from safetensors.numpy import save_file

END = "<|im_end|>"
TEMPLATE = """
{%- if tools %}<|im_start|>system
Tools: {% for tool in tools %}{{ tool | tojson }} {% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{%- if m.role == "tool" %}<tool_response>{{ m.content }}</tool_response>
{%- else %}{{ m.content }}{% endif %}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
"""ChatML with thinking, which can be switched off, and calls in JSON."""

# The marks that publishers make tokens of their own. The first kind is not marked as special.
_PLAIN = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>|<｜tool[^｜]+｜>"
_SPECIAL = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?(?:INST|THINK|ARGS|[A-Z]+_[A-Z]+)\]|</?s>"

_HEAD, _UNITS, _VOCABULARY, _THETA = 64, 128, 448, 1e8
_HIDDEN = 5 * _HEAD
# The hidden state has five one-hot blocks. Place 0 of each means "none of ours".
_NOW, _BEFORE, _EARLIER, _CUE, _NEXT = range(0, _HIDDEN, _HEAD)
_ONE = _HEAD - 1


def write_scripted(folder, reply, *, template=TEMPLATE, stops=(END,), cues=None):
    """`reply` is a list of pieces, each of which is one token. End it with one of `stops`.

    `cues` maps a text to the reply that a prompt with that text gets. Of several, the last in
    `cues` wins.
    """
    folder, cues = Path(folder), cues or {}
    folder.mkdir(parents=True, exist_ok=True)
    replies = [reply, *cues.values()]
    pieces = list(dict.fromkeys([*cues, *(piece for each in replies for piece in each)]))
    assert len(pieces) < _ONE, "there are too many different pieces"
    places = {piece: place for place, piece in enumerate(pieces, 1)}
    ids = _write_tokenizer(folder, template, pieces, list(cues), stops)

    embedding, head = np.zeros((2, _VOCABULARY, _HIDDEN), np.float32)
    embedding[:, [_NOW, _ONE]] = 1
    for piece, place in places.items():
        embedding[ids[piece], [_NOW, _NOW + place]] = 0, 1
        head[ids[piece], _NEXT + place] = 4
    block = _attention(len(cues)) | _mlp([[places[piece] for piece in each] for each in replies])
    for name, ones in (("input_layernorm", 2), ("post_attention_layernorm", 5)):
        block[name] = np.full(_HIDDEN, (ones / _HIDDEN) ** 0.5, np.float32)  # It undoes the norm.
    tensors = {f"model.layers.0.{name}": values for name, values in block.items()}
    tensors |= {"model.embed_tokens": embedding, "lm_head": head}
    tensors["model.norm"] = np.ones(_HIDDEN, np.float32)
    save_file({f"{name}.weight": v for name, v in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "hidden_size": _HIDDEN,
        "intermediate_size": _UNITS,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "head_dim": _HEAD,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": 131072,
        "rope_theta": _THETA,
        "rms_norm_eps": 1e-9,
        "eos_token_id": [ids[stop] for stop in stops],
    }
    tiny.write_json(folder / "config.json", config)
    return folder


def _write_tokenizer(folder, template, pieces, cues, stops):
    """A token for each byte, mark and piece. Only marks and cues are found in a prompt's text."""
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    marks = re.findall(f"{_PLAIN}|{_SPECIAL}", " ".join(["<s>", template, *pieces, *stops]))
    added = list(dict.fromkeys([*marks, *cues, *stops]))
    names = {text: as_bytes.pre_tokenize_str(text)[0][0] for text in pieces if text not in added}
    names |= {text: text for text in added}
    tokens = dict.fromkeys([*sorted(as_bytes.alphabet()), *names.values()])
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    for text in added:
        special = text not in cues and not re.fullmatch(_PLAIN, text)
        tokenizer.add_tokens([tokenizers.AddedToken(text, special=special, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": stops[0], "chat_template": template}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return {text: vocabulary[name] for text, name in names.items()}


def _attention(cues):
    q, k, v = np.zeros((3, 3 * _HEAD, _HIDDEN), np.float32)
    o = np.zeros((_HIDDEN, 3 * _HEAD), np.float32)
    speeds, places = _THETA ** -np.linspace(0, 1, _HEAD // 2, endpoint=False), np.arange(_ONE)
    for back, block in enumerate((_BEFORE, _EARLIER), 1):
        # A query that is turned back by so many positions matches the key that far back.
        rows = (back - 1) * _HEAD + np.arange(_HEAD)
        q[rows, _ONE] = 24 * np.concatenate([np.cos(back * speeds), -np.sin(back * speeds)])
        k[rows[: _HEAD // 2], _ONE] = 24
        v[rows[:_ONE], _NOW + places] = o[block + places, rows[:_ONE]] = 1
    first, ranks = 2 * _HEAD, np.arange(1, cues + 1)  # The cues have the first places.
    slowest = first + _HEAD // 2 - 1  # Rope hardly turns this pair.
    q[slowest, _ONE], k[slowest, _NOW + ranks] = 16, 16 * ranks
    v[first, _ONE], v[first, _NOW + ranks], v[first + ranks, _NOW + ranks] = 1, -1, 1
    o[_CUE + places, first + places] = 1
    return {f"self_attn.{n}_proj": values for n, values in zip("qkvo", (q, k, v, o), strict=True)}


def _mlp(replies):
    rules = {}
    for cue, reply in enumerate(replies):
        for index, piece in enumerate(reply):
            past = zip((_NOW, _BEFORE, _EARLIER), reply[:index][::-1], strict=False)
            context = (_CUE + cue, *(block + place for block, place in past))
            same = rules.setdefault(context, piece) == piece
            assert same, f"the three pieces before piece {index} occur twice: join or split one"
    gate, up, down = np.zeros((3, _UNITS, _HIDDEN), np.float32)
    for unit, (context, piece) in enumerate(rules.items()):
        gate[unit, list(context)], gate[unit, _ONE] = 40, -40 * (len(context) - 0.5)
        up[unit, _ONE], down[unit, _NEXT + piece] = 0.05, 4 ** len(context)  # The longest wins.
    return {"mlp.gate_proj": gate, "mlp.up_proj": up, "mlp.down_proj": down.T.copy()}
