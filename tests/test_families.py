"""The engine's features on the families that differ most from a plain decoder."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from served import Served

import modelbay
from modelbay.engine.api.prompt import Chat
from modelbay.fields import Fields
from modelbay.plugin import PictureSlot
from modelbay.registry.discovery import _catalogue, catalogue, gguf_model_type
from modelbay.testing import write_example
from modelbay.text.encoding import PromptLimit

ROOT = Path(__file__).parent.parent
PROMPTS = [tiny.random_ids(150), [7, 8, 9] * 20, [1]]


def test_the_catalogue_and_the_root_list_every_plugin():
    projects = {
        p.parent.name: tomllib.loads(p.read_text())["project"]
        for p in ROOT.glob("plugins/*/pyproject.toml")
    }
    claims = {
        p["name"]: sorted(p["entry-points"].get("modelbay.architectures", ()))
        for p in projects.values()
    }
    assert {name: sorted(types) for name, types in catalogue().items()} == claims
    for project in projects.values():
        heads = project["entry-points"].get("modelbay.heads", ())
        assert _catalogue()[project["name"]].get("heads", []) == list(heads)
        for name, model_type in project["entry-points"].get("modelbay.gguf", {}).items():
            architecture, _, key = name.partition("+")
            assert gguf_model_type(architecture, {key}) == model_type
            assert _catalogue()[project["name"]]["gguf"][name] == model_type
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"{p['name']} @ {{root:uri}}/plugins/{f}" for f, p in projects.items()} <= set(needs)


def replies(engine, prompts):
    fields = {"temperature": 0, "max_tokens": 40, "logprobs": 0, "ignore_eos": True}
    reply = engine.completions.create(prompt=prompts, **fields)
    return [choice.logprobs.token_logprobs for choice in reply.choices]


@pytest.mark.parametrize("family", ["rwkv", "mixtral"])
def test_batches_cache_speculation_and_grammars(tmp_path, family):
    model = write_example(f"modelbay-{family}", tmp_path / "model")
    with modelbay.Engine(model, quantization="q4", prefix_cache_mode="disable") as engine:
        alone = [replies(engine, [prompt])[0] for prompt in PROMPTS]
    options = {"prefill_chunk_size": 37, "speculative_mode": "prompt_lookup"}
    with modelbay.Engine(model, quantization="q4", **options) as engine:
        assert replies(engine, PROMPTS) == replies(engine, PROMPTS) == alone
        assert engine.metrics()["cached_tokens_total"] == 128
        assert (
            engine.metrics()["draft_tokens_total"] > engine.metrics()["accepted_draft_tokens_total"]
        )
        form = {"type": "json_object", "schema": {"enum": [{"long_key": 1}, {"long_key": 2}]}}
        reply = engine.completions.create(prompt="x", response_format=form)
        assert json.loads(reply.choices[0].text) in form["schema"]["enum"]


@pytest.mark.parametrize("family", ["rwkv", "mixtral"])
def test_through_the_server(tmp_path, family):
    model = write_example(f"modelbay-{family}", tmp_path / "model")
    fields = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 20}
    with modelbay.Engine(model, quantization="q4") as engine:
        expected = engine.chat.completions.create(**fields).choices[0].message.content
    with Served(model, "-q", "q4") as server, server.client() as client:
        stream = client.chat.completions.create(model=family, stream=True, **fields)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return write_example("modelbay-phi3v", tmp_path_factory.mktemp("vision") / "model")


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (30, 30, 3), np.uint8))


def look(engine, *pictures):
    content = [
        *({"type": "image", "image": each} for each in pictures),
        {"type": "text", "text": "Hi"},
    ]
    reply = engine.chat.completions.create(
        messages=[{"role": "user", "content": content}], temperature=0, max_tokens=4, logprobs=True
    )
    return reply.choices[0].model_dump(), reply.usage.prompt_tokens_details.cached_tokens


def test_the_prefix_cache_tells_pictures_apart(vision):
    with modelbay.Engine(vision, quantization="q8", prefix_cache_mode="disable") as engine:
        first, second = (look(engine, picture(seed))[0] for seed in (1, 2))
    assert first != second
    with modelbay.Engine(vision, quantization="q8", prefill_chunk_size=50) as engine:
        assert look(engine, picture(1)) == (first, 0)
        assert look(engine, picture(2)) == (second, 0)
        again, cached = look(engine, picture(1))
        assert (again, cached >= 256) == (first, True)


def test_pictures_on_the_command_line(vision, tmp_path):
    picture(1).save(tmp_path / "a b.png")
    with modelbay.Engine(vision, quantization="q8") as engine:
        expected = look(engine, picture(1))[0]["message"]["content"]
    flags = ("-q", "q8", "--temperature", 0, "--max-tokens", 4)
    ran = tiny.cli("run", vision, "Hi", "--image", tmp_path / "a b.png", "--json", *flags)
    assert json.loads(ran.stdout)["choices"][0]["message"]["content"] == expected
    chatted = tiny.cli("chat", vision, *flags, input=f"/image '{tmp_path}/a b.png'\nHi\n")
    assert chatted.stdout.splitlines() == f"{expected}\n".splitlines()


@pytest.mark.parametrize(("plugin", "tag"), [("phi3v", "<|image_1|>"), ("llava", "<image>")])
def test_a_pictures_tag_in_a_message_is_text(tmp_path, plugin, tag):
    tokenizer = modelbay.load_tokenizer(write_example(f"modelbay-{plugin}", tmp_path / "model"))
    content = [{"type": "image", "image": picture(1)}, {"type": "text", "text": f"What is {tag}?"}]
    chat = Chat.read(Fields({"messages": [{"role": "user", "content": content}]}))
    parts, _ = chat.encode(tokenizer, None, PromptLimit(1000, "messages"))
    assert [part for part in parts if not isinstance(part, int)] == [PictureSlot(0)]
    assert f"What is {tag}?" in tokenizer._as_text(parts)


def test_a_latent_cache_takes_only_the_latents_size(tmp_path):
    model = write_example("modelbay-deepseek", tmp_path / "model", "deepseek-v3")
    with modelbay.Engine(model, quantization="q4") as engine:
        (group,) = engine._model.manifest.cache_groups
    assert group.page_bytes / 64 == 2 * (32 + 8) * 2  # Layers, latent and rope key, float16.


def test_after_the_last_keys_a_prompt_goes_on_with_one_row(tmp_path):
    """The last two of the four layers read the keys of the first two."""
    model, rows = write_example("modelbay-gemma4", tmp_path / "model", "gemma4"), []

    def count(kernel, arguments, before):
        if before and kernel.startswith("attention"):
            rows.append(arguments[-1].shape[0])

    with modelbay.Engine(model, quantization="q4", prefix_cache_mode="disable") as engine:
        engine._model.runner.watch(count)
        fields = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        alone, with_all = (
            engine.completions.create(prompt=PROMPTS[0], echo=echo, **fields).choices[0].logprobs
            for echo in (False, True)
        )
    assert rows == [150, 150, 1, 1, 150, 150, 150, 150]
    assert alone.token_logprobs == with_all.token_logprobs[-1:]


@pytest.mark.parametrize(("kind", "has"), [("jamba", "has a reference"), ("acme", "has no ref")])
def test_an_unknown_type_is_told_how_to_start_a_plugin(command, tmp_path, kind, has):
    model = tiny.write_llama(tmp_path / "my model", model_type=kind)
    output = command("run", model, "Hi", status=1)
    assert f"transformers {has}" in output
    assert f"modelbay plugin new {kind} --from '{model}'" in output
