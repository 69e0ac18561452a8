"""Gene symbols: their aliases, and the family names that stand for several genes."""

import re
from collections.abc import Iterable

import msgspec

from fhir_mapping.datafiles import load_toml
from immune_cds_core.caching import cache_with_size_limit


class _GeneTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    aliases: dict[str, str]
    families: dict[str, tuple[str, ...]]


_GENES = load_toml("genes.toml", _GeneTable)
_ALIAS_GROUPS = "|".join(f"(?P<{symbol}>{pattern})" for symbol, pattern in _GENES.aliases.items())
_ALIAS = re.compile(rf"\b(?:{_ALIAS_GROUPS})\b", re.IGNORECASE)


def replace_gene_aliases(text: str) -> str:
    """Return `text` with each alias, such as HER2, replaced by its HGNC symbol."""
    return _ALIAS.sub(lambda match: match.lastgroup or match[0], text)


def expand_gene_families(symbols: Iterable[str]) -> list[str]:
    """Return `symbols`, with each family name such as NTRK replaced by its members."""
    return [gene for symbol in symbols for gene in _GENES.families.get(symbol, (symbol,))]


@cache_with_size_limit
def find_gene_symbols(text: str) -> frozenset[str]:
    """Return the words of `text` that may be gene symbols. Case distinguishes the gene MET from the word."""
    return frozenset(expand_gene_families(re.findall(r"\w+", replace_gene_aliases(text))))
