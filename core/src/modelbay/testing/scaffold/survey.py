"""What a new plugin starts from: a checkpoint's config and tensor names, or else Llama's shape."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, Self

import attrs

from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.hub import locate
from modelbay.errors import CheckpointError
from modelbay.testing import reference
from modelbay.testing.examples import TENSORS
from modelbay.testing.scaffold.keys import Keys
from modelbay.testing.scaffold.layout import Layout
from modelbay.testing.seeded import Shapes

_PLAIN_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}
_PLAIN_PARTS = [
    *("model.embed_tokens", "model.norm", "lm_head"),
    *(f"model.layers.0.{name}_layernorm" for name in ("input", "post_attention")),
    *(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")),
]


@attrs.frozen
class Survey:
    model_type: str
    keys: Keys
    layout: Layout
    example: dict[str, Mapping[str, Any]]
    """The example's JSON files, by name."""
    notes: list[str]

    @classmethod
    def plain(cls, model_type: str) -> Self:
        keys = Keys({"model_type": model_type} | _PLAIN_CONFIG)
        example = {"config.json": keys.shrunk(), reference.OVERRIDES: {"model_type": "llama"}}
        note = (
            "The model is a plain rotary decoder, and its example is compared with one: delete "
            f"{reference.OVERRIDES} from the example once yours differs."
        )
        return cls(model_type, keys, _plain_layout(), dict(example), [note])

    @classmethod
    def of(cls, model: str) -> Self:
        path, remote = locate(model)
        folder = Folder(path)
        if not folder.has_file("config.json"):
            raise CheckpointError(
                f"{model} has no config.json. Give a checkpoint in transformers' format."
            )
        settings = folder.settings("config.json")
        if not re.fullmatch(r"\w[\w.-]*", model_type := settings.text("model_type"), re.ASCII):
            raise settings.error("model_type", "it must be made of letters, digits, _ . and -")
        keys, notes = Keys(settings.values), []
        example: dict[str, Mapping[str, Any]] = {"config.json": keys.shrunk()}
        if missing := keys.missing():
            notes.append(f"config.py reads {', '.join(missing)}, which this config.json lacks.")
        if not (shapes := _tensor_shapes(folder, remote.name if remote else None)):
            notes.append("No tensor names were to be had, so the commonest ones are assumed.")
            return cls(model_type, keys, _plain_layout(), example, notes)
        layout = Layout(shapes, keys.size("hidden_size"))
        if any(re.search(r"query_key_value|wqkv", name) for name in shapes):
            notes.append("If the fused queries, keys and values go head by head, add a Regroup.")
        if reference.obstacle(folder) not in (None, reference.NEEDS_TORCH):
            notes.append(
                "transformers does not know this type, so no check can tell whether the maths is "
                "right. Compare some logits with the publisher's code."
            )
            example[TENSORS] = _shrunk_shapes(shapes, layout.blocks, keys)
        return cls(model_type, keys, layout, example, notes)


def _plain_layout() -> Layout:
    return Layout({f"{part}.weight": (1, 1) for part in _PLAIN_PARTS}, hidden_size=1)


def _tensor_shapes(folder: Folder, hub_id: str | None) -> Shapes:
    """From the weights if they are here, from their headers on the hub, or from transformers."""
    if shapes := folder.tensor_shapes():
        return shapes
    if hub_id is not None:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        with contextlib.suppress(Exception):  # Whatever the cause, there is another way below.
            files = huggingface_hub.get_safetensors_metadata(hub_id).files_metadata.values()
            return {name: tuple(t.shape) for file in files for name, t in file.tensors.items()}
    return {} if reference.obstacle(folder) else reference.parameter_shapes(folder)


def _shrunk_shapes(shapes: Shapes, blocks: str, keys: Keys) -> dict[str, list[int]]:
    """Each size that the config explains is replaced by the example's."""
    tiny = dict(zip(_sizes(keys), _sizes(Keys(keys.shrunk())), strict=True))
    return {
        re.sub(rf"^{re.escape(blocks)}\.\d+\.", f"{blocks}.{{n}}.", name): [
            tiny.get(size, min(size, 64)) for size in shape
        ]
        for name, shape in shapes.items()
    }


def _sizes(keys: Keys) -> list[int]:
    """Where two are equal, the later is the likelier meaning."""
    hidden, heads = keys.size("hidden_size", 64), keys.size("heads", 4)
    head, inner = keys.size("head_dim", hidden // heads), keys.size("intermediate_size", 4 * hidden)
    q, kv = heads * head, keys.size("kv_heads", heads) * head
    context, vocabulary = keys.size("context_length"), keys.size("vocab_size")
    return [context, head, 2 * inner, q + 2 * kv, kv, q, inner, vocabulary, hidden]
