"""The child process that turns a reply's Markdown into safe HTML for the chat page.

Parsing and highlighting are pure Python, and some inputs make them very slow. In the front process
they would stall every stream.
"""

import functools

import nh3
import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from modelbay.system import parent

_MAX_HTML_CHARACTERS = 4_000_000

# The parser escapes HTML already. The sanitizer is a second guard, and it filters link URLs.
_SANITIZER = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "blockquote", "ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6"),
        *("a", "em", "strong", "s", "pre", "code", "span"),
        *("table", "thead", "tbody", "tr", "th", "td"),
    },
    attributes={"a": {"href"}, "ol": {"start"}, "code": {"class"}, "span": {"class"}},
    tag_attribute_values={
        cell: {"style": {f"text-align:{side}" for side in ("left", "center", "right")}}
        for cell in ("th", "td")
    },
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="code-")


@functools.lru_cache(64)  # The search for an unknown language reads every installed package.
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


@functools.lru_cache(64)  # A streaming reply is rendered many times with the same code blocks.
def _highlight(code: str, language: str, _attributes: str) -> str:
    """The code as highlighted HTML, or an empty string, for which markdown-it escapes it itself."""
    lexer = _lexer(language) if language else None
    return pygments.highlight(code, lexer, _FORMATTER) if lexer else ""


def _images_to_links(state: StateCore) -> None:
    """Turn images into links: an image loads without a click, and its URL could leak the chat."""
    for block in state.tokens:
        tokens: list[Token] = []
        in_link = False
        for token in block.children or ():
            in_link = token.type == "link_open" or (in_link and token.type != "link_close")
            if token.type != "image":
                tokens.append(token)
                continue
            address = str(token.attrs["src"])
            label = Token("text", "", 0, content=token.content or address)
            opening = Token("link_open", "a", 1, attrs={"href": address})
            tokens += [label] if in_link else [opening, label, Token("link_close", "a", -1)]
        if tokens:
            block.children = tokens


_PARSER = MarkdownIt("js-default", {"html": False, "breaks": True, "highlight": _highlight})
_PARSER.core.ruler.push("images_to_links", _images_to_links)


def to_html(text: str) -> str | None:
    """Sanitized HTML, or `None` if that is too large, as when a long link is used many times."""
    html = _PARSER.render(text)
    return _SANITIZER.clean(html) if len(html) <= _MAX_HTML_CHARACTERS else None


if __name__ == "__main__":
    parent.serve(to_html)
