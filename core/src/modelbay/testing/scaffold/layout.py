"""Recognises a decoder's parts among a checkpoint's tensor names, and writes the rules for them."""

import collections
import re
from collections.abc import Mapping

import numpy as np

from modelbay.checkpoint.mapping import Tensors, apply_rules
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.plugin import Fuse, Ignore, Rename, Rule, Transpose
from modelbay.plugin.mapping import find

_OUTSIDE_BLOCKS = {
    "embed_tokens": "embed_tokens|wte|embed_in|tok_embeddings|word_embeddings",
    "embed_positions": "wpe",
    "norm": "norm|ln_f|norm_f|final_(?:layer_?)?norm|embedding_norm",
    "lm_head": "lm_head|embed_out|output|output_layer",
}
_IN_A_BLOCK = {
    "input_layernorm": "input_layernorm|ln_1|attention_norm|operator_norm|norm_?1",
    "self_attn": "self_attn|self_attention|attention|attn",
    "post_attention_layernorm": "post_attention_layernorm|ln_2|ffn_norm|pre_ff_layernorm|norm_?2",
    "mlp": "mlp|ffn|feed_forward",
}
_IN_ATTENTION = {
    "qkv_proj": "qkv_proj|c_attn|query_key_value|[wW]qkv|W_pack",
    "o_proj": "o_proj|out_proj|c_proj|dense|wo",
    "q_norm": "q_norm|q_layernorm",
    "k_norm": "k_norm|k_layernorm",
}
_UP, _DOWN = (
    "up_proj|gate_up_proj|c_fc|fc1|fc_in|dense_h_to_4h|w3",
    "down_proj|c_proj|fc2|fc_out|dense_4h_to_h|w2",
)
_DERIVED = ("rotary_emb.inv_freq", "self_attn.masked_bias", "self_attn.bias")


class TensorLayout:
    """A checkpoint's tensors under the generated model's names. `rules` is the mapping to those."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], hidden_size: int) -> None:
        self.rules: list[Rule] = []
        self._tensors = without_values(shapes)
        self.blocks = _block_list(shapes)
        """The checkpoint's name for the list of blocks."""
        self._name_the_parts()
        self.gated = self._name_the_mlp(hidden_size)
        self._fuse("self_attn.qkv_proj", "q_proj|query|wq", "k_proj|key|wk", "v_proj|value|wv")
        for pattern in _DERIVED:
            if self.has(pattern):
                self._add(Ignore(pattern, because="the config determines it"))

    def has(self, pattern: str) -> bool:
        return any(find(pattern, name) for name in self._tensors)

    def shape(self, pattern: str) -> tuple[int, ...] | None:
        return next((t.shape for name, t in self._tensors.items() if find(pattern, name)), None)

    def blocks_with(self, part: str) -> list[int]:
        found = (re.match(rf"layers\.(\d+)\.{part}\.", name) for name in self._tensors)
        return sorted({int(each[1]) for each in found if each})

    def in_every_block(self, part: str) -> bool:
        return bool(found := self.blocks_with(part)) and found == self.blocks_with(r"\w+")

    def names_in_block(self, number: int) -> frozenset[str]:
        prefix = f"layers.{number}."
        return frozenset(name[len(prefix) :] for name in self._tensors if name.startswith(prefix))

    def _name_the_parts(self) -> None:
        root, dot, rest = self.blocks.partition(".")
        # transformers saves a checkpoint under a prefix even if it was published without one.
        self._add(Rename(f"^{root}" if dot else "^transformer" if root == "h" else "^model", ""))
        if (blocks := rest or root) != "layers":
            self._add(Rename(f"^{blocks}", "layers"))
        for part, spellings in _OUTSIDE_BLOCKS.items():
            found = self._first(rf"(?!layers\.)((?:\w+\.)*(?:{spellings}))\.weight")
            if found not in (None, part):
                self._add(Rename(f"^{found}", part))
        for part, spellings in _IN_A_BLOCK.items():
            if (found := self._first(rf"layers\.\d+\.({spellings})\..*")) not in (None, part):
                self._add(Rename(str(found), part))
        for part, spellings in _IN_ATTENTION.items():
            self._rename("self_attn", spellings, part)

    def _name_the_mlp(self, hidden_size: int) -> bool:
        """Add the rules for the MLP's tensors, and return whether the MLP is gated."""
        up, down = self._leaf("mlp", _UP), self._leaf("mlp", _DOWN)
        if up is None or down is None:
            return True
        up_shape, down_shape = (self.shape(f"mlp.{leaf}.weight") or () for leaf in (up, down))
        if down_shape[0] != hidden_size and down_shape[-1] == hidden_size:
            for part in ("self_attn", "mlp"):
                self._add(Transpose(f"{part}.*.weight"))
        fused = self._fuse("mlp.gate_up_proj", "gate_proj|w1", up)
        gated = fused or np.prod(up_shape) == 2 * np.prod(down_shape)
        if not fused:
            self._rename("mlp", up, "gate_up_proj" if gated else "fc1")
        self._rename("mlp", down, "down_proj" if gated else "fc2")
        return bool(gated)

    def _fuse(self, pattern: str, *spellings: str) -> bool:
        parts = [self._leaf(pattern.partition(".")[0], each) for each in spellings]
        found = tuple(filter(None, parts))
        return len(found) == len(parts) and self._add(Fuse(pattern, found))

    def _rename(self, parent: str, spellings: str, leaf: str) -> None:
        if (found := self._leaf(parent, spellings)) not in (None, leaf):
            self._add(Rename(f"{parent}.{found}", f"{parent}.{leaf}"))

    def _leaf(self, parent: str, spellings: str) -> str | None:
        return self._first(rf"layers\.\d+\.{parent}\.({spellings})\.weight")

    def _first(self, regex: str) -> str | None:
        return next((m[1] for name in self._tensors if (m := re.fullmatch(regex, name))), None)

    def _add(self, rule: Rule) -> bool:
        try:
            self._tensors = apply_rules(self._tensors, [rule])
        except CheckpointError:  # A wrong guess; those tensors are listed as unclaimed.
            return False
        self.rules.append(rule)
        return True


def without_values(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Placeholder tensors that have only names and shapes, for trying rules on."""
    return {
        name: StoredTensor(name, shape, "F32", lambda start, stop: np.empty(0))
        for name, shape in shapes.items()
    }


def _block_list(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The name of the list of blocks: of all numbered lists, the one with the most weights."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, shape in shapes.items():
        if found := re.match(r"([\w.]+?)\.\d+\.", name):
            sizes[found[1]] += int(np.prod(shape))
    return max(sizes, key=sizes.__getitem__, default="model.layers")
