"""A model's folder is a stranger's. What goes past a limit is refused before it costs much."""

import json
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import quantizers
import tiny
from safetensors.numpy import save_file

import modelbay
from modelbay.checkpoint import limits
from modelbay.pipeline.source import Source

HELLO = [{"role": "user", "content": "Hi"}]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return tiny.write_llama(tmp_path)


def edit(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)


def text(name, content):
    return lambda folder: (folder / name).write_text(content)


def hollow(name, size, start=b""):
    def damage(folder):
        (folder / name).write_bytes(start)
        os.truncate(folder / name, size)

    return damage


def index(*files):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        tiny.write_json(folder / INDEX, {"weight_map": dict(enumerate(files))})

    return damage


def pipe(folder):
    index("shard")(folder)
    os.mkfifo(folder / "shard")


def tensor(name, shape):
    return lambda folder: save_file({name: np.ones(shape, "f4")}, folder / "model.safetensors")


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
PAST = [
    (hollow("config.json", 1 << 40), "over 33,554,432 bytes"),
    (hollow("tokenizer.json", 1 << 40), "over 134,217,728 bytes"),
    (
        hollow("model.safetensors", 1 << 27, (1 << 26).to_bytes(8, "little")),
        "header of .* has over",
    ),
    (text("config.json", '{"a":' * 65 + "1" + "}" * 65), "over 64 levels"),
    (text("config.json", "[" * 100_000), "over 64 levels"),
    (text("config.json", "[]," * 1_000_001), "lists and objects"),
    (text("chat_template.jinja", "a" * (1 << 21)), "over 1,048,576 characters"),
    (edit("config.json", num_hidden_layers=10**9), "the limit is 512"),
    (edit("config.json", partial_rotary_factor=1e308), "too large for float32"),
    (edit("config.json", intermediate_size=1e30), "the limit is 1,099,511,627,776"),
    (edit("config.json", vocab_size=10**10), "vocab_size, but the limit"),
    (edit("config.json", head_dim=1 << 30), "head_dim, but the limit"),
    (text("added_tokens.json", '{"<x>": 1e15}'), "which no model can have"),
    (text("added_tokens.json", '{"<x>": -1}'), "which no model can have"),
    (text("added_tokens.json", json.dumps(dict.fromkeys(range(100_001), 1))), "added tokens"),
    (
        edit("tokenizer.json", normalizer={"type": "Sequence", "normalizers": [DOUBLING] * 60}),
        "longer",
    ),
    (index(*map(str, range(10_001))), "over 10,000 shards"),
    (index("/etc/model.safetensors"), "no file in its folder"),
    (index("a/../../model.safetensors"), "no file in its folder"),
    (index("C:model.safetensors"), "no file in its folder"),
    (edit("tokenizer_config.json", bos_token="\ud800"), "half a character"),
    (edit("config.json", rope_scaling={"x" * 5000: 1}), 'but no "rope_type"'),
    (pipe, "not a regular file"),
    (tensor("\x1b[2J", 1), "no tensor's name"),
    (tensor("a" * 2000, 1), "no tensor's name"),
    (tensor("a", (1,) * 9), "over 8 axes"),
]


@pytest.mark.parametrize(("damage", "message"), PAST, ids=[message for _, message in PAST])
def test_past_a_limit(folder, damage, message):
    damage(folder)
    with pytest.raises(modelbay.CheckpointError, match=message) as caught:
        modelbay.load_tokenizer(folder)
        Source.open(folder).tensors()
    assert len(str(caught.value)) < 500


def test_a_long_name_does_not_flood_the_message(folder):
    tiny.edit_json(folder / "config.json", model_type="x" * 5000, note="😀")
    with pytest.raises(modelbay.PluginError, match=r"type 'x{79}\. transformers"):
        Source.open(folder)


def test_too_many_tensors(folder, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 10)
    with pytest.raises(modelbay.CheckpointError, match="over 10 tensors"):
        Source.open(folder).tensors()


@pytest.mark.parametrize(
    ("pattern", "message"), [("(.|.|.)*(?<=x)", "timed out"), ("a{99999999}", "counted repetition")]
)
def test_an_adapters_pattern_cannot_run_without_end(folder, monkeypatch, pattern, message):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)
    name = "model.layers.0.self_attn.q_proj.lora_{}.weight"
    save_file(
        {name.format(n): np.ones((96, 96), "f4") for n in "AB"},
        folder / "adapter_model.safetensors",
    )
    tiny.write_json(folder / "adapter_config.json", {"rank_pattern": {pattern: 1}})
    with pytest.raises(modelbay.CheckpointError, match=message):
        quantizers.parameters(Source.open(folder).with_adapter(str(folder)))


def rendered(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return modelbay.load_tokenizer(folder).apply_chat_template(HELLO, tokenize=False)


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOPS, "ran for over"),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),
        ("{{ 'a' * 10 ** 10 }}", "MiB of memory"),
        ("{{ messages[0].content.center(10 ** 10) }}", "MiB of memory"),
        ("{{ '%2000000000s' % messages }}", "MiB of memory"),
        ("{{ messages[0].content * 10 ** 6 }}", "far longer than its messages"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ raise_exception.__globals__.sys }}", "sandbox"),
        ("{{ '{0.__globals__}'.format(strftime_now) ~ lipsum.__globals__.os }}", "sandbox"),
        ("{% include 'config.json' %}", "no loader"),
    ],
)
def test_a_template_is_stopped_and_the_next_one_works(folder, monkeypatch, template, message):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.1)
    with pytest.raises(modelbay.ModelbayError, match=message):
        rendered(folder, template)
    assert rendered(folder, "{{ messages[0].content }}") == "Hi"


def test_a_renderer_that_was_killed_is_started_again(folder):
    rendered(folder, "a")
    commands = {p: p.as_dict(["cmdline"], [])["cmdline"] for p in psutil.Process().children()}
    renderers = [p for p, command in commands.items() if "modelbay.text.renderer" in command]
    assert renderers
    for renderer in renderers:
        renderer.kill()
        os.waitid(os.P_PID, renderer.pid, os.WEXITED | os.WNOWAIT)
    assert rendered(folder, "b") == "b"


def test_threads_and_forks_each_get_their_own_prompt(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    tokenizer = modelbay.load_tokenizer(folder)

    def check(name):
        for text in (f"{name} {number}" for number in range(50)):
            chat = [{"role": "user", "content": text}]
            assert tokenizer.apply_chat_template(chat, tokenize=False) == text

    (forked := multiprocessing.get_context("fork").Process(target=check, args=["fork"])).start()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, "abc"))
    forked.join(60)
    assert forked.exitcode == 0
