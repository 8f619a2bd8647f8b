"""Made-up families that go through every door of the core. Their oracle is under `examples`."""

import attrs
import numpy as np

from modelbay.plugin import (
    Conversation,
    ModelConfig,
    PictureInput,
    PictureSlot,
    Placement,
    Rope,
    hookimpl,
)

SIDE = 3
"""A picture is so many tokens high and wide."""


@attrs.frozen(kw_only=True)
class Config(ModelConfig):
    kind: str


@hookimpl
def parse_config(settings):
    return Config(
        kind=settings.text("model_type").removeprefix("outside_"),
        layers=2,
        hidden_size=64,
        heads=4,
        kv_heads=2,
        head_dim=24,
        vocab_size=320,
        context_length=512,
        rope=Rope(dims=12, theta=100.0, axes=(0, 1, 2, 0, 1, 2)),
    )


@hookimpl
def build_model(config):
    from modelbay_outside import model

    return {"matrix": model.Matrix, "doors": model.Doors, "encoder": model.Encoder}[config.kind](
        config
    )


@hookimpl
def conversation_template():
    def render(messages, tools):
        prompt, pictures = [], 0
        for message in messages:
            content = message["content"]
            for part in [{"text": content}] if isinstance(content, str) else content:
                prompt.append(part["text"] if "text" in part else PictureSlot(pictures))
                pictures += "text" not in part
        return prompt

    return Conversation(render=render, stop_tokens=["<|im_end|>"])


@hookimpl
def preprocess_image(config, image):
    if config.kind != "doors":
        return None
    pixels = np.asarray(image.resize((SIDE, SIDE)), np.float32).reshape(-1, 3) / 255
    return PictureInput({"pixels": pixels}, SIDE**2)


@hookimpl
def place_tokens(length, pictures):
    """A picture stands at one time, and spreads over rows and columns."""
    positions, grid = np.arange(length)[:, None].repeat(3, 1), np.indices((1, SIDE, SIDE))
    for start in pictures:
        positions[start : start + SIDE**2] = positions[start] + grid.reshape(3, -1).T
        positions[start + SIDE**2 :] -= SIDE**2 - SIDE
    return Placement(positions=positions, spans=[(start, start + SIDE**2) for start in pictures])
