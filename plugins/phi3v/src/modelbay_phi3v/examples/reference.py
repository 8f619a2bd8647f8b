"""The reference for `modelbay plugin check`. transformers lacks this family, so it is assembled
from CLIP and Phi-3's decoder."""

import copy
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def logits(config: dict[str, Any], tensors: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
    return decode(config, tensors, tensors["model.embed_tokens.weight"][ids])


def decode(config: dict[str, Any], tensors: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """The logits for embedded tokens."""
    settings: dict[str, Any] = copy.deepcopy(config) | {"model_type": "phi3"}
    settings["rope_scaling"]["type"] = "longrope"
    decoder = transformers.Phi3ForCausalLM(transformers.Phi3Config.from_dict(settings))
    decoder.load_state_dict({k: torch.tensor(v) for k, v in tensors.items() if "vision" not in k})
    decoder.eval().requires_grad_(False)
    return decoder(inputs_embeds=torch.tensor(rows)[None]).logits[0].numpy()


def picture_embeddings(
    config: dict[str, Any], tensors: dict[str, np.ndarray], image: Image.Image
) -> np.ndarray:
    """For a picture of 3 : 2 and four crops: it becomes 672 x 448, and then 2 x 2 tiles."""

    def under(prefix: str) -> dict[str, torch.Tensor]:
        prefix = f"model.vision_embed_tokens.{prefix}"
        return {
            k[len(prefix) :]: torch.tensor(v) for k, v in tensors.items() if k.startswith(prefix)
        }

    functional = torch.nn.functional
    canvas = Image.new("RGB", (672, 672), "white")
    canvas.paste(image.resize((672, 448), Image.Resampling.BILINEAR), (0, 112))
    whole = torch.tensor((np.asarray(canvas) / 255 - _MEAN) / _STD).float().permute(2, 0, 1)
    view = functional.interpolate(whole[None], (336, 336), mode="bicubic")[0]
    tiles = [whole[:, y : y + 336, x : x + 336] for y in (0, 336) for x in (0, 336)]

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    clip = transformers.CLIPVisionModel(
        transformers.CLIPVisionConfig(num_attention_heads=1, image_size=336, patch_size=14, **sizes)
    )
    clip.load_state_dict(under("img_processor.vision_model."))
    clip.eval().requires_grad_(False)
    states = clip(torch.stack([view, *tiles]), output_hidden_states=True).hidden_states[-2]
    patches = states[:, 1:].reshape(5, 24, 24, 64)
    grids = torch.cat([patches[:, y::2, x::2] for y in (0, 1) for x in (0, 1)], -1)

    rows = [(grids[tile][y], grids[tile + 1][y]) for tile in (1, 3) for y in range(12)]
    row_end, tiles_end = under("")["sub_GN"][0, 0], under("")["glb_GN"][0]
    parts = [part for row in rows for part in (*row, row_end)]
    parts += [tiles_end, *(part for row in grids[0] for part in (row, row_end))]
    inner = functional.gelu(functional.linear(torch.cat(parts), **under("img_projection.0.")))
    return functional.linear(inner, **under("img_projection.2.")).numpy()
