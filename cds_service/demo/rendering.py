"""Rendering of card Markdown and message JSON for the sandbox."""

import re

import msgspec
from markdown_it import MarkdownIt
from markupsafe import Markup

MAX_JSON_CHARACTERS = 60_000

_BASE64_DATA_PATTERN = re.compile(r'("data": "[\w+/]{60})[\w+/=]+"')
# Raw HTML and images are disabled, and markdown-it rejects link schemes such as javascript:.
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")


def render_markdown(text: str) -> Markup:
    tokens = _MARKDOWN.parse(text)
    for token in tokens:
        # Column alignment is an inline style, which the Content Security Policy forbids.
        token.attrs.pop("style", None)
    return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def format_truncated_json(value: object) -> str:
    """Return indented JSON, with base64 data shortened and at most MAX_JSON_CHARACTERS kept."""
    text = _BASE64_DATA_PATTERN.sub(r'\1…"', format_json(value))
    if len(text) <= MAX_JSON_CHARACTERS:
        return text
    return f"{text[:MAX_JSON_CHARACTERS]}\n… and {len(text) - MAX_JSON_CHARACTERS:,} more characters"
