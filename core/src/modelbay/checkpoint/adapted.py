"""A checkpoint and a LoRA adapter, seen as one folder."""

from collections.abc import Sequence

from modelbay.checkpoint.folder import ADAPTER_CONFIG, SMALL_FILES, TEKKEN, Folder, SavedTemplate
from modelbay.checkpoint.lora import Adapter
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.checkpoint.tied import untied
from modelbay.plugin import ModelConfig, Rule
from modelbay.registry.family import Family

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", TEKKEN, "vocab.json", "vocab.txt")
_TOKEN_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")


class AdaptedFolder(Folder):
    """A base model with a LoRA adapter merged into its tensors.

    The adapter's tokenizer, template and settings replace the base's, since it was trained on them.
    """

    takes_adapter = False

    def __init__(self, base: Folder, adapter: Adapter, rules: Sequence[Rule], untie: bool) -> None:
        super().__init__(base.path)
        self._settings["config.json"] = base.settings("config.json")
        self._base, self._adapter, self._rules, self._untie = base, adapter, rules, untie
        self._replaced = _replaced_files(adapter)

    def owner_of(self, name: str) -> Folder:
        return self._adapter if name in self._replaced else self

    def saved_template(self) -> SavedTemplate | None:
        return None if _TEMPLATES[0] in self._replaced else self._base.saved_template()

    def own_settings(self) -> dict[str, bytes | None]:
        """The contents of the small files that differ from the base's; `None` for an absent one."""

        def content(folder: Folder, name: str) -> bytes | None:
            return folder.read_bytes(name) if folder.has_file(name) else None

        own = {name: content(self, name) for name in sorted(self._replaced)}
        return {name: data for name, data in own.items() if data != content(self._base, name)}

    def tensors(self) -> dict[str, StoredTensor]:
        return self._adapter.merged(super().tensors(), self._rules, self._untie)

    def weights_stamp(self) -> list[object]:
        settings = self._adapter.settings(ADAPTER_CONFIG).values
        return [*super().weights_stamp(), self._adapter.weights_stamp(), settings]


def adapted(base: Folder, adapter: Adapter, family: Family, config: ModelConfig) -> Folder:
    """Merge an adapter into `base`. A tied head is untied if the adapter changes either matrix."""
    rules, untied_base = base.rules(family, config), untied(base)
    untie = adapter.changes_embedding_or_head(rules) and untied_base.parse_config(family) != config
    return AdaptedFolder(untied_base if untie else base, adapter, rules, untie)


def _replaced_files(adapter: Adapter) -> set[str]:
    """The adapter's small files, and the base's files that would take precedence over them."""
    names = {name for name in SMALL_FILES if adapter.has_file(name)} - {"config.json"}
    if names.intersection(_VOCABULARIES):
        names |= {*_VOCABULARIES, "merges.txt", "added_tokens.json"}
    if "tokenizer_config.json" in names:
        names.update(_TOKEN_SETTINGS)
    inline = "chat_template" in adapter.settings("tokenizer_config.json")
    if inline or names.intersection(_TEMPLATES):
        names |= {*_TEMPLATES, "additional_chat_templates/tool_use.jinja"}
    return names
