"""Spelling suggestions for names with a single typo.

A name that is merely similar gets no suggestion, because it may be another drug or test.
"""

import re
from collections.abc import Mapping

_MIN_WORD_LENGTH = 5  # ALT and ALP differ by one letter
_COMMON_PREFIX_LENGTH = 3  # apatinib and afatinib differ by one letter, near the start
# Other substances whose names differ from a listed name by one letter.
_LOOK_ALIKES = frozenset({"capex", "nexavir", "supraene", "tasirna", "thyroglobulin"})


def suggest_correction(text: str, names: Mapping[str, str]) -> str | None:
    """Return the key of `names` that `text` misspells, or None.

    Return None also if the candidate keys have different values.
    """
    input_words = _split_words(text[:100])
    prefix_letters = sorted("".join(input_words)[:_COMMON_PREFIX_LENGTH])
    words_by_name = {name: _split_words(name) for name in names if name[:1].lower() in prefix_letters}
    if input_words in words_by_name.values() or _LOOK_ALIKES.intersection(input_words):
        return None
    candidates = [name for name in words_by_name if _is_typo(input_words, words_by_name[name])]
    if len({names[name] for name in candidates}) != 1:
        return None
    return names[candidates[0]] if names[candidates[0]] in candidates else candidates[0]


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _is_typo(input_words: list[str], name_words: list[str]) -> bool:
    if len(input_words) != len(name_words):
        return False
    mismatches = [
        (input_word, name_word)
        for input_word, name_word in zip(input_words, name_words, strict=True)
        if input_word != name_word
    ]
    if len(mismatches) != 1:
        return False
    [(input_word, name_word)] = mismatches
    if min(len(input_word), len(name_word)) < _MIN_WORD_LENGTH or not (input_word + name_word).isalpha():
        return False
    has_same_prefix = sorted(input_word[:_COMMON_PREFIX_LENGTH]) == sorted(name_word[:_COMMON_PREFIX_LENGTH])
    return has_same_prefix and _is_single_edit(input_word, name_word)


def _is_single_edit(first: str, second: str) -> bool:
    """Return whether two words differ by one insertion, deletion, substitution or transposition.

    Allowing two edits would match streptomycin to streptozocin.
    """
    while first and second and first[0] == second[0]:
        first = first[1:]
        second = second[1:]
    is_transposition = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposition or first[1:] == second or first == second[1:] or first[1:] == second[1:]
