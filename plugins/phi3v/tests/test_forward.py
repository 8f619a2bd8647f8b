"""transformers does not know this family, but has its parts: CLIP, and Phi-3's decoder."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import modelbay
from modelbay.testing import write_example

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def under(tensors, prefix):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def embed_picture(torch, transformers, tensors, image):
    """For a picture of 90 x 60, which becomes 672 x 448 and then 2 x 2 tiles."""
    functional = torch.nn.functional
    canvas = Image.new("RGB", (672, 672), "white")
    canvas.paste(image.resize((672, 448), Image.Resampling.BILINEAR), (0, 112))
    whole = torch.tensor((np.asarray(canvas) / 255 - MEAN) / STD).float().permute(2, 0, 1)
    view = functional.interpolate(whole[None], (336, 336), mode="bicubic")[0]
    tiles = [whole[:, y : y + 336, x : x + 336] for y in (0, 336) for x in (0, 336)]

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.CLIPVisionConfig(
        num_attention_heads=1, image_size=336, patch_size=14, **sizes
    )
    clip = transformers.CLIPVisionModel(config).eval()
    clip.load_state_dict(under(tensors, "img_processor.vision_model."))
    states = clip(torch.stack([view, *tiles]), output_hidden_states=True).hidden_states[-2]
    patches = states[:, 1:].reshape(5, 24, 24, 64)
    grids = torch.cat([patches[:, y::2, x::2] for y in (0, 1) for x in (0, 1)], -1)

    rows = [(grids[tile][y], grids[tile + 1][y]) for tile in (1, 3) for y in range(12)]
    row_end, tiles_end = tensors["sub_GN"][0, 0], tensors["glb_GN"][0]
    parts = [part for row in rows for part in (*row, row_end)]
    parts += [tiles_end, *(part for row in grids[0] for part in (row, row_end))]
    first, second = (under(tensors, f"img_projection.{n}.") for n in (0, 2))
    return functional.linear(
        functional.gelu(functional.linear(torch.cat(parts), **first)), **second
    )


def test_a_reply_to_a_picture_matches_torch(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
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

    tensors = {k: torch.tensor(v) for k, v in load_file(folder / "model.safetensors").items()}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "phi3"}
    settings["rope_scaling"]["type"] = "longrope"
    decoder = transformers.Phi3ForCausalLM(transformers.Phi3Config.from_dict(settings)).eval()
    decoder.load_state_dict({k: v for k, v in tensors.items() if "vision" not in k})
    encode, table = modelbay.load_tokenizer(folder).encode, tensors["model.embed_tokens.weight"]
    before, after = encode("<|user|>\n"), encode("\nHi<|end|>\n<|assistant|>\n")
    with torch.no_grad():
        vision = under(tensors, "model.vision_embed_tokens.")
        picture = embed_picture(torch, transformers, vision, image)
        rows = torch.cat([table[before], picture, table[[*after, *tokens[:-1]]]])
        expected = decoder(inputs_embeds=rows[None]).logits[0, -6:].log_softmax(-1)

    assert reply.usage.prompt_tokens == len(before) + 757 + len(after)
    assert tokens == expected.argmax(-1).tolist()
    got = [entry.logprob for entry in reply.choices[0].logprobs.content]
    np.testing.assert_allclose(got, expected.max(-1).values, atol=2e-4)
