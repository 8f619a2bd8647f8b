"""Each number in the manual's table of limits is the code's."""

import re
from pathlib import Path

from modelbay.batch import line_file, lines
from modelbay.checkpoint import factors
from modelbay.checkpoint import limits as files
from modelbay.cli import main, piped
from modelbay.engine.api import call, in_flight, limits, pictures, prompt
from modelbay.engine.api.tools import tool_set
from modelbay.engine.decoding import grammar, structure
from modelbay.loading import options
from modelbay.pipeline.library import package
from modelbay.plugin import config
from modelbay.registry.guard import plugin_timeout
from modelbay.server import body, connections, dispatcher, memory, page_routes, stored
from modelbay.server.apis import responses_request
from modelbay.text import encoding, messages

PAGE = Path(__file__).parents[1] / "docs" / "limits.md"
FLAGS = {each.name: each.default for each in main.commands["serve"].params}
SIZES = files._SIZES
# By the start of a row's name.
NUMBERS = {
    "a prompt |": [limits.MAX_PROMPT_TOKENS],
    "a prompt's text": [encoding.MIN_CHARACTERS, encoding.CHARACTERS_PER_TOKEN],
    "the system prompt": [100 * call._MOST_SYSTEM_SHARE],
    "messages": [messages.MAX_MESSAGES],
    "`n`": [call.MAX_N],
    "prompts times": [limits.MAX_SEQUENCES],
    "texts to embed": [limits.MAX_SEQUENCES, limits.MAX_PROMPT_TOKENS],
    "all prompts": [limits.MAX_REQUEST_TOKENS],
    "`stop`": [call.MAX_STOPS, call.MAX_STOP_LENGTH],
    "top log": [call.MAX_TOP_LOGPROBS],
    "`tools`": [tool_set.MAX_TOOLS],
    "a schema": [structure.MAX_GRAMMAR_CHARACTERS],
    "compiling a grammar": [grammar.COMPILE_SECONDS],
    "a grammar's work": [grammar.TOKEN_SECONDS],
    "a grammar's memory": [grammar.MEMORY, grammar.STACK],
    "pictures": [prompt.MAX_PICTURES, pictures.FETCH_SECONDS],
    "a picture": [pictures.MAX_BYTES, pictures.MAX_PIXELS],
    "decoding a picture": [pictures.DECODE_SECONDS, pictures.DECODE_MEMORY],
    "input that is piped": [piped.MAX_BYTES],
    "a batch's file": [line_file.MAX_LINES, lines.MAX_ID_CHARACTERS],
    "unfinished work": [in_flight.MAX_SEQUENCES, in_flight.MAX_PROMPT_TOKENS],
    "a body": [body.MAX_BODY_MIB << 20, body.MAX_TEXT_MIB << 20],
    "arrays and objects": [body.MAX_CONTAINERS],
    "nesting": [body.MAX_DEPTH],
    "sending a body": [connections.PATIENCE_SECONDS, body._SLOWEST_BYTES_PER_SECOND],
    "a reply that is not streamed": [dispatcher.MAX_REPLY_MIB << 20],
    "stored responses": [stored.MAX_STORED_MIB << 20],
    "a response's": [responses_request.MAX_METADATA_CHARACTERS],
    "the chat page": [page_routes.MAX_TEXTS, page_routes.MAX_CHARACTERS, page_routes._CPU_SECONDS],
    "a reply that is not read": [connections.PATIENCE_SECONDS],
    "a stream's unread": [],
    "an idle connection": [connections.KEEP_ALIVE_SECONDS],
    "requests for one model": [FLAGS["max_queue"]],
    "models that are loaded": [FLAGS["max_loaded_models"]],
    "memory for bodies": [FLAGS["max_queue_mib"] << 20, memory.FREE_BYTES],
    "connections": [FLAGS["max_connections"]],
    "requests that are running": [FLAGS["grace_period"]],
    "a file other": [files.FILE_BYTES],
    "a config": [files.JSON_BYTES, files.JSON_CONTAINERS, files.JSON_DEPTH],
    "shards": [files.SHARDS],
    "tensors": [files.TENSORS, files.AXES],
    "a GGUF": [files.GGUF_HEADER_BYTES, files.GGUF_KEYS, files.GGUF_ITEMS, files.GGUF_TENSORS],
    "the name": [files.NAME_CHARACTERS],
    "layers": [SIZES["layers"]],
    "experts": [config._MOST["experts"], SIZES["heads"], SIZES["head_dim"]],
    "the hidden size": [SIZES["hidden_size"]],
    "the vocabulary": [files.TOKEN_IDS],
    "the context": [SIZES["context_length"]],
    "any other size": [config._LARGEST],
    "added tokens": [files.ADDED_TOKENS],
    "how much": [files.TEXT_GROWTH],
    "a template's text": [files.TEMPLATE_CHARACTERS],
    "rendering": [files.TEMPLATE_SECONDS, files.TEMPLATE_MEMORY],
    "a rendered prompt": [files.PROMPT_GROWTH],
    "adapters": [options.MAX_ADAPTERS, factors.MAX_RANK],
    "matching a key": [files.PATTERN_SECONDS],
    "a compiled library": [package._MOST_BYTES],
}


def test_the_table_has_the_codes_numbers(monkeypatch):
    monkeypatch.delenv("MODELBAY_PLUGIN_TIMEOUT", raising=False)
    expected = NUMBERS | {"a plugin's import": [plugin_timeout()]}
    table = PAGE.read_text(encoding="utf-8").split("\n## ")[0]
    found = {}
    for row in re.findall(r"^\| (?!What|\*\*)(.*) \|$", table, re.MULTILINE):
        name = next((start for start in expected if row.startswith(start)), row)
        limit = re.sub(r"\(\d+\)", "", row.partition(" | ")[2])  # Less the HTTP status.
        found[name] = [
            int(digits.replace(",", "")) << {"": 0, " KiB": 10, " MiB": 20}[unit]
            for digits, unit in re.findall(r"\b(\d[\d,]*)( KiB| MiB)?", limit)
        ]
    assert found == expected


def test_no_limit_of_a_folder_is_left_out():
    stated = {number for numbers in NUMBERS.values() for number in numbers}
    values = {name: value for name, value in vars(files).items() if name.isupper()}
    assert set((values.pop("_SIZES") | values).values()) <= stated
