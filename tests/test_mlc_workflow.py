"""MLC-LLM's documented steps, typed as there but for the program's name."""

import runpy
import shlex
from pathlib import Path

import pytest
import tiny

import modelbay

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
STEPS = """
convert_weight ./dist/models/M/ --quantization q4f16_1 -o dist/M-q4f16_1-MLC
gen_config ./dist/models/M/ --quantization q4f16_1 --conv-template {template} -o dist/M-q4f16_1-MLC/
compile ./dist/M-q4f16_1-MLC/mlc-chat-config.json --device cpu -o dist/libs/M-q4f16_1-cpu.so
chat dist/M-q4f16_1-MLC --model-lib dist/libs/M-q4f16_1-cpu.so
"""
QUESTION = "What is the capital of France?"


def follow(folder, template, typed):
    for step in STEPS.format(template=template).strip().splitlines():
        settings = "/set temperature=0;max_tokens=12\n"
        done = tiny.cli(*shlex.split(step), cwd=folder, input=settings + typed)
        assert done.returncode == 0, done.stderr
    assert "Compiling" not in done.stderr
    return done.stdout


@pytest.mark.install
def test_a_real_model(tmp_path):
    import huggingface_hub

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(tiny.SMOLLM, name, local_dir=tmp_path / "dist/models/M")
    assert "Paris" in follow(tmp_path, "chatml", QUESTION)


@pytest.mark.install
@pytest.mark.skipif(not REFERENCE.exists(), reason="The reference cases are not here.")
@pytest.mark.parametrize(
    ("case", "template"), [("phi3.5v", "phi-3-vision"), ("glm4", "glm"), ("internlm2", "chatml")]
)
def test_a_reference_case(tmp_path, case, template):
    build = runpy.run_path(str(REFERENCE / "build.py"))["build"]
    model = build(REFERENCE / "cases" / case, tmp_path / "dist/models/M")
    content, typed = [{"type": "text", "text": QUESTION}], QUESTION
    if "vision" in template:
        picture = min((REFERENCE / "images").glob("*.png"))
        content.insert(0, {"type": "image_url", "image_url": {"url": picture}})
        typed = f"/image {picture}\n{typed}"
    with modelbay.Engine(model, quantization="q4f16_1", conv_template=template) as engine:
        messages = [{"role": "user", "content": content}]
        reply = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=12)
    assert reply.usage.completion_tokens == 12
    assert reply.choices[0].message.content in follow(tmp_path, template, typed)
