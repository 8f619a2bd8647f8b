"""A picture and text together, against the reference that `plugin check` has for each alone."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import modelbay
from modelbay.testing import write_example


def test_a_reply_to_a_picture_matches_torch(tmp_path):
    reference = pytest.importorskip("modelbay_phi3v.examples.reference")
    folder = write_example("modelbay-phi3v", tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8))
    content = [{"type": "image", "image": image}, {"type": "text", "text": "Hi"}]
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.chat.completions.create(
            messages=[{"role": "user", "content": content}],
            max_tokens=6,
            temperature=0,
            logprobs=True,
            return_token_ids=True,
            ignore_eos=True,
        )
    tokens = reply.choices[0].token_ids

    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    encode, table = modelbay.load_tokenizer(folder).encode, tensors["model.embed_tokens.weight"]
    before, after = encode("<|user|>\n"), encode("\nHi<|end|>\n<|assistant|>\n")
    picture = reference.picture_embeddings(config, tensors, image)
    rows = np.concatenate([table[before], picture, table[[*after, *tokens[:-1]]]])
    logits = reference.decode(config, tensors, rows)[-6:]
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    assert reply.usage.prompt_tokens == len(before) + 757 + len(after)
    assert tokens == expected.argmax(-1).tolist()
    got = [entry.logprob for entry in reply.choices[0].logprobs.content]
    np.testing.assert_allclose(got, expected.max(-1), atol=2e-4)
