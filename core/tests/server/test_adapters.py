"""LoRA adapters through the server and `batch`."""

import json

import click
import httpx
import pytest
from adapters import write_adapter
from click.testing import CliRunner
from served import Served

import modelbay
from modelbay.cli import main
from modelbay.cli.serve import read_settings, serve

GREEDY = {"prompt": "Once", "max_tokens": 12, "temperature": 0}


def test_a_request_chooses_an_adapter_by_its_model(tiny_llama, tmp_path):
    folders = {n: write_adapter(tiny_llama, tmp_path / "private" / n, seed=ord(n)) for n in "ab"}
    names = [tiny_llama.name, *folders]
    with modelbay.Engine(tiny_llama, quantization="q8", lora_modules=folders) as engine:
        expected = [
            (n, engine.completions.create(model=n, **GREEDY).choices[0].text) for n in names
        ]
    assert len({text for _, text in expected}) == 3
    flags = ["-q", "q8", "--lora-modules", *(f"{name}={path}" for name, path in folders.items())]

    with Served(tiny_llama, *flags) as server, httpx.Client(base_url=server.url) as http:
        listing = http.get("/v1/models")
        parents = [(each["id"], each["parent"]) for each in listing.json()["data"]]
        assert parents == [(names[0], None), ("a", names[0]), ("b", names[0])]
        assert "private" not in listing.text
        *replies, wrong = [
            http.post("/v1/completions", json=GREEDY | {"model": name}).json()
            for name in (*names, "c")
        ]
        assert [(reply["model"], reply["choices"][0]["text"]) for reply in replies] == expected
        assert f"Choose from: {', '.join(names)}." in wrong["error"]["message"]
        assert server.metric("requests_total", model="a", route="/v1/completions", status=200) == 1

    lines = [{"url": "/v1/completions", "body": GREEDY | {"model": name}} for name in (*names, "c")]
    command = ["batch", *flags, str(tiny_llama), str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert CliRunner().invoke(main, command).exit_code == 0
    *results, wrong = map(json.loads, (tmp_path / "out").read_text().splitlines())
    replies = [result["response"]["body"] for result in results]
    assert [(reply["model"], reply["choices"][0]["text"]) for reply in replies] == expected
    assert wrong["error"]["code"] == "model_not_found"


def read(*arguments):
    return read_settings(serve.make_context("serve", list(arguments)))


def test_the_flag_as_vllm_has_it(tmp_path, monkeypatch):
    given = '{"name": "b", "path": "org/b", "base_model_name": "org/m"}'
    settings = read("org/m", "--lora-modules", "a=x=y", given, "--additional-models", "org/n")
    assert [model.adapters for model in settings.models] == [{"a": "x=y", "b": "org/b"}, {}]
    (tmp_path / "serve.toml").write_text('lora-modules = ["a=x=y", "b=org/b"]')
    assert (
        read("org/m", "--config", str(tmp_path / "serve.toml"), "--additional-models", "org/n")
        == settings
    )
    monkeypatch.setenv("MODELBAY_LORA_MODULES", "a=x")
    assert read("org/m").models[0].adapters == {"a": "x"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("m --lora-modules=path", "NAME=PATH"),
        ("m --lora-modules path", "NAME=PATH"),
        ("m --lora-modules a=x a=y", "two adapters are named a"),
        ("m --lora-modules m=x", "answer to the name m"),
        ("--lora-modules a=x", "needs a MODEL"),
    ],
)
def test_bad_flags(flags, words):
    with pytest.raises(click.UsageError, match=words):
        read(*flags.split())
