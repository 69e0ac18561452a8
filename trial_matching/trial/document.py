"""A YAML reader that keeps scalars as text, with their line numbers.

YAML's implicit typing would read `no` as false and `162.90` as 162.9.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NoReturn

import yaml

from fhir_mapping.terminology.typos import suggest_correction
from immune_cds_core.errors import DataError

MAX_FILE_BYTES = 200_000
MAX_NODE_COUNT = 20_000  # with aliases expanded
MAX_DEPTH = 20


@lru_cache(8192)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, with runs of spaces, hyphens and underscores as one `_`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class YamlNode:
    """A node of a trial file, with typed accessors whose errors give the file and line."""

    def __init__(self, path: Path, node: yaml.Node) -> None:
        self._path = path
        self._node = node

    def raise_error(self, message: str) -> NoReturn:
        """Raise `DataError` with `message`, prefixed by this node's file and line."""
        raise DataError(f"{self._path}, line {self._node.start_mark.line + 1}: {message}")

    @property
    def is_empty(self) -> bool:
        return not self._node.value or self._node.tag.endswith(":null")

    @property
    def is_scalar(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    def parse_text(self) -> str:
        """Return the non-empty scalar, with whitespace collapsed."""
        if not self.is_scalar or not self._node.value.strip():
            self.raise_error("this value must be a single word, number or phrase.")
        return " ".join(self._node.value.split())

    def parse_number(self, min_value: float, max_value: float, label: str) -> float:
        """Return a number from `min_value` to `max_value`. A percentage is valid if `max_value` is 1."""
        text = self.parse_text()
        try:
            number = float(text[:-1]) / 100 if text.endswith("%") and max_value == 1 else float(text)
        except ValueError:
            number = math.nan
        if not (min_value <= number <= max_value and math.isfinite(number)):
            self.raise_error(
                f"{label} must be a number from {min_value:g} to {max_value:g}, not {text[:40]!r}."
            )
        return number

    def parse_boolean(self) -> bool:
        answers = {"true": "true", "yes": "true", "false": "false", "no": "false"}
        return self.parse_choice(answers, "answer") == "true"

    def parse_list(self) -> list[YamlNode]:
        """Return the items of a non-empty list. Any other value is treated as a list of one item."""
        if self.is_empty:
            self.raise_error("this list must have at least one item.")
        nodes = self._node.value if self.is_list else [self._node]
        return [YamlNode(self._path, node) for node in nodes]

    def parse_mapping(self, allowed_keys: Iterable[str]) -> dict[str, YamlNode]:
        """Return the values of a mapping by key. Each key must be in `allowed_keys` and occur once."""
        names = {name: name for name in allowed_keys}
        if not isinstance(self._node, yaml.MappingNode):
            self.raise_error(
                f"this value must be a mapping of `key: value` pairs. The keys are {', '.join(names)}."
            )
        fields = {}
        for key_node, value_node in self._node.value:
            key = YamlNode(self._path, key_node)
            if key.parse_text().isdigit():
                key.raise_error("a comma ends a value here. Write numbers as 1500 or 1.5.")
            name = key.parse_choice(names, "key")
            if name in fields:
                key.raise_error(f"{name} is given twice.")
            fields[name] = YamlNode(self._path, value_node)
        return fields

    def parse_choice(self, choices: Mapping[str, str], label: str, hint: str = "") -> str:
        """Return the value in `choices` whose key equals this scalar after `normalize_name`."""
        keys_by_normalized_name = {normalize_name(name): name for name in choices}
        text = self.parse_text()
        if normalize_name(text) not in keys_by_normalized_name:
            self.raise_error(f"unknown {label} {text[:60]!r}.{_format_suggestion(text, choices)}{hint}")
        return choices[keys_by_normalized_name[normalize_name(text)]]


def _format_suggestion(text: str, choices: Mapping[str, str]) -> str:
    if correction := suggest_correction(text, choices):
        return f" Did you mean {correction}?"
    values = dict.fromkeys(choices.values())
    return f" Choose from {', '.join(values)}." if len(values) <= 40 else ""


def read_document(path: Path) -> YamlNode:
    """Return the root node of the YAML file at `path`, after checking its size and depth."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is over {MAX_FILE_BYTES // 1000} kB, which is too long for a trial file.")
    try:
        # A word processor's no-break spaces and curly quotes look like the plain ones.
        text = path.read_text(encoding="utf-8-sig").translate(str.maketrans("\xa0“”", ' ""'))
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "use spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise DataError(f"{path}, line {line}: this is not YAML: {cause}.") from None
    except UnicodeDecodeError, yaml.YAMLError:
        raise DataError(f"{path} is not plain text in UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise DataError(f"{path} is nested more than {MAX_DEPTH} deep.") from None
    if root is None:
        raise DataError(f"{path} is empty.")
    _check_size(path, root, count(), 0)
    return YamlNode(path, root)


def _check_size(path: Path, node: yaml.Node, node_counter: Iterator[int], depth: int) -> None:
    if next(node_counter) > MAX_NODE_COUNT or depth > MAX_DEPTH:
        YamlNode(path, node).raise_error(
            f"over {MAX_NODE_COUNT:,} values or {MAX_DEPTH} levels, with aliases expanded."
        )
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            children = item if isinstance(item, tuple) else (item,)
            for child in children:
                _check_size(path, child, node_counter, depth + 1)
