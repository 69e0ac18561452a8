"""Unicode normalisation of chart text, applied once where the text enters a parser."""

import re
import unicodedata

# NFKC alone would turn "10³" into "103" and "1½" into "11/2".
_EXPONENT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹])")
_MIXED_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_REPLACEMENTS = str.maketrans(
    {
        **dict.fromkeys("\u2010\u2012\u2212", "-"),  # hyphen, figure dash and minus sign
        **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),  # invisible characters
        "\u2044": "/",  # fraction slash
    }
)


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, without invisible characters."""
    if text.isascii():
        return text
    text = _MIXED_FRACTION.sub(" ", _EXPONENT.sub("^", text))
    return unicodedata.normalize("NFKC", text).translate(_REPLACEMENTS)
