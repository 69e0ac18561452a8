"""Display text: template strings as Markdown or plain text, truncation and letter case."""

import re
from collections.abc import Iterable
from string.templatelib import Template

_MARKUP = re.compile(r"[\\`*_\[\]|~#!@$]|(?<=\])\(|:(?=/)|(?<=www)\.", re.IGNORECASE)


type Text = str | Template


def join_text(separator: str, items: Iterable[Text]) -> Template:
    """Return the non-empty `items` joined by `separator`."""
    templates = [t"{item}" for item in items if item]
    return sum((t"{separator}" + template for template in templates[1:]), templates[0]) if templates else t""


def to_plain_text(text: Text) -> str:
    if not isinstance(text, Template):
        return str(text)
    return "".join(part if isinstance(part, str) else to_plain_text(part.value) for part in text)


def to_markdown(text: Text) -> str:
    """Return `text` as Markdown, with `strong` interpolations in bold.

    All text is escaped, including literals, so that chart content cannot become markup.
    """
    if isinstance(text, Template):
        parts = ((part, "") if isinstance(part, str) else (part.value, part.format_spec) for part in text)
        return "".join(
            f"**{to_markdown(part)}**" if spec == "strong" else to_markdown(part) for part, spec in parts
        )
    escaped_text = _MARKUP.sub(r"\\\g<0>", _replace_unprintable(str(text)).replace("&", "&amp;"))
    # "<5" opens no tag, and should read the same in an EHR that shows Markdown raw.
    return re.sub(r"<(?![=\d])", "&lt;", escaped_text)


def truncate_text(text: str, max_length: int = 80) -> str:
    """Return `text` as one printable line of at most `max_length` characters."""
    text = " ".join(_replace_unprintable(text[: max_length + 1]).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _replace_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def lowercase_initial(label: str) -> str:
    """Return `label` with its first letter in lower case, unless it is an abbreviation."""
    return label[0].lower() + label[1:] if label[1:2].islower() else label
