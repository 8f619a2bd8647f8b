"""Reads special tokens, stop tokens and chat templates from a checkpoint's various files."""

import attrs

from modelbay.checkpoint import limits
from modelbay.checkpoint.folder import TEKKEN, Folder
from modelbay.errors import CheckpointError
from modelbay.json_types import JsonObject

_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_NAMED = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)


@attrs.frozen
class AddedToken:
    """A token that is matched by its name, before the text around it is tokenized."""

    name: str
    id: int
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False


class TokenizerSettings:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.config = folder.settings("tokenizer_config.json")

    def named_tokens(self) -> dict[str, str]:
        """The names of `bos_token`, `eos_token` and the like, where the tokenizer has them."""
        values = self._special_tokens()
        if self.folder.has_file(TEKKEN):  # Mistral's own reader assumes these two.
            values = {"bos_token": "<s>", "eos_token": "</s>"} | values
        return {key: name for key in _NAMED if (name := _token_name(values.get(key)))}

    def added_tokens(self) -> list[AddedToken]:
        listed, tokens = self.config.section("added_tokens_decoder"), {}
        older = self.folder.settings("added_tokens.json")
        special = {*self.named_tokens().values(), *self._additional_special()}
        for name in older.values:
            tokens[name] = AddedToken(name, int(older.number(name)), name in special)
        for key in listed.values:
            entry = listed.section(key)
            if not key.isdecimal() or len(key) > 20:
                raise listed.error(key, "its key must be a token id")
            flags = {flag: entry.flag(flag, False) for flag in ("special", "lstrip", "rstrip")}
            tokens[entry.text("content")] = AddedToken(entry.text("content"), int(key), **flags)
        if len(tokens) > limits.ADDED_TOKENS:
            raise limits.exceeded("The tokenizer", limits.ADDED_TOKENS, "added tokens")
        for token in tokens.values():
            if not 0 <= token.id < limits.TOKEN_IDS or len(token.name) > limits.NAME_CHARACTERS:
                raise CheckpointError(
                    f"The tokenizer adds {token.name!r:.40} as the token {token.id}, which no "
                    "model can have. Restore the publisher's files."
                )
        return sorted((token for token in tokens.values() if token.name), key=lambda t: t.id)

    def stop_tokens(self) -> list[str | int]:
        """The EOS tokens from all of the files, as ids or names."""
        found: list[str | int] = []
        for file in ("generation_config.json", "config.json"):
            settings = self.folder.settings(file)
            if isinstance(settings.values.get("eos_token_id"), list):
                found += map(int, settings.numbers("eos_token_id"))
            elif "eos_token_id" in settings:
                found.append(int(settings.number("eos_token_id")))
        return found + [name for key, name in self.named_tokens().items() if key == "eos_token"]

    def chat_templates(self) -> dict[str, str]:
        """The templates by name; most checkpoints have only `default`."""
        if self.folder.has_file("chat_template.jinja"):
            files = {"default": "chat_template.jinja", "tool_use": _TOOL_TEMPLATE}
            return {
                n: self.folder.read_text(f) for n, f in files.items() if self.folder.has_file(f)
            }
        for settings in (self.folder.settings("chat_template.json"), self.config):
            match settings.values.get("chat_template"):
                case None | "":
                    continue
                case str(text):
                    return {"default": text}
                case list(entries) if entries and all(map(_is_named_template, entries)):
                    return {entry["name"]: entry["template"] for entry in entries}
            raise settings.error("chat_template", "it must be a Jinja template")
        return {}

    def _special_tokens(self) -> JsonObject:
        """As in transformers, special_tokens_map.json overrides tokenizer_config.json, unless the
        latter has an `added_tokens_decoder`."""
        if "added_tokens_decoder" in self.config.values:
            return dict(self.config.values)
        return {**self.config.values, **self.folder.settings("special_tokens_map.json").values}

    def _additional_special(self) -> list[str]:
        keys = ("additional_special_tokens", "extra_special_tokens")
        lists = (each.get(k) for each in (self.config.values, self._special_tokens()) for k in keys)
        tokens = (token for values in lists if isinstance(values, list) for token in values)
        return [name for name in map(_token_name, tokens) if name]


def _token_name(value: object) -> str | None:
    name = value.get("content") if isinstance(value, dict) else value
    return name if isinstance(name, str) else None


def _is_named_template(entry: object) -> bool:
    keys = ("name", "template")
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)
