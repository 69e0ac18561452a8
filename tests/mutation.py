"""Seeded mutation of JSON values and bytes, for fuzz tests.

IMMUNE_CDS_MUTATIONS=100 runs 100 times as many cases.
"""

import json
import os
import random
from functools import reduce
from operator import getitem

CASE_MULTIPLIER = int(os.environ.get("IMMUNE_CDS_MUTATIONS", 1))
FIRST_SEED = int(os.environ.get("IMMUNE_CDS_FIRST_SEED", 0))

EDGE_CASE_NUMBERS = [0, -0.0, -1, 0.5, 5e-324, 1e-300, 1e39, 1e308, -1e308, 2**31, 2**63, 10**400]
EDGE_CASE_DATES = [
    *("1801-01-01T00:00:00+23:59", "2999-12-31T23:59:59-23:59", "0001-01-01", "9999-12-31T23:59:59-14:00"),
    *("1801", "2999-12", "2024-02-29", "2026-02-30", "2026-W45-4", "20261105", "2026-11-05T23:59:60Z"),
    *(
        "2026-11-05T14:00:00+05:45:30.5",
        "2026-11-05T10:00",
        "2026-11-05",
        "2026-11",
        "2026",
        "٢٠٢٦-11-04",
    ),
]
EDGE_CASE_STRINGS = [
    *(
        "",
        " ",
        "\0",
        "a\0b",
        "\ud800",
        "\n",
        "\u202e",
        "\U0001f9ec",
        "²",
        "٣",
        "İ",
        "%",
        "%s",
        "{0}",
        "{value}",
    ),
    *("NaN", "inf", "-1e999", "1,", ",", "<", ">1e5", "9" * 5000, "x" * 5000, "語" * 500, "a " * 2000),
    *("/", ".", "..", "#", "?", "[", "a/b/c", "Patient/", "Medication/\0", "Location/ ", "<b>*_`|](", "=1+1"),
]
EDGE_CASE_STRUCTURES = [None, True, False, [], {}, [None], [[]], [{}], {"": None}]
_EDGE_CASE_BYTES = [
    b"\0",
    b"\xff",
    b"\xc3",
    b"\xed\xa0\x80",
    b"\\",
    b"\\ud800",
    b"\\u0000",
    b"e999",
    b"-",
    b"9" * 30,
]
_DELIMITER_BYTES = [bytes([mark]) for mark in b"\"'{}[],:;\n\r\t #&*!=."]


def iter_seeded_rngs(case_count):
    """Yield a random generator for each case, with its seed in the attribute `number`.

    pytest shows the seed among a failure's local variables.
    """
    for seed in range(FIRST_SEED, FIRST_SEED + case_count * CASE_MULTIPLIER):
        rng = random.Random(seed)
        rng.number = seed
        yield rng


def mutate_json(value, rng, max_mutations=4):
    """Return a copy of `value` with some nodes replaced, removed, duplicated or swapped."""
    root = [json.loads(json.dumps(value))]
    for _ in range(rng.randint(1, max_mutations)):
        paths = list(_iter_paths(root))[1:] or [(0,)]
        *parent_path, key = rng.choice(paths)
        parent = reduce(getitem, parent_path, root)
        roll = rng.random()
        if roll < 0.1 and parent_path:
            del parent[key]
        elif roll < 0.15:
            parent[key] = [parent[key]] * 2
        elif roll < 0.25:
            other_json = json.dumps(reduce(getitem, rng.choice(paths), root))
            if "://" not in other_json:  # a URL must not be copied to a field where it could be followed
                parent[key] = json.loads(other_json)
        else:
            parent[key] = _choose_edge_case(parent[key], rng)
    return root[0]


def mutate_bytes(data, rng):
    """Return `data` with a few bytes changed, inserted, removed or truncated."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(data) + 1)
        roll = rng.random()
        if roll < 0.05:
            del data[offset:]
        elif roll < 0.25:
            del data[offset : offset + rng.randint(1, 8)]
        elif roll < 0.5:
            data[offset : offset + 1] = rng.randbytes(1)
        else:
            data[offset:offset] = rng.choice(_EDGE_CASE_BYTES + _DELIMITER_BYTES)
    return bytes(data)


def serialize_corrupted(value, rng, serialize=json.dumps):
    """Return `value` serialized to bytes, with either its structure or its bytes mutated."""
    if rng.random() < 0.75:
        return serialize(mutate_json(value, rng)).encode(errors="surrogatepass")
    return mutate_bytes(serialize(value).encode(), rng)


def _iter_paths(value, path=()):
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*path, key)
        yield from _iter_paths(value[key], (*path, key))


def _choose_edge_case(value, rng):
    """Return an edge-case replacement for `value`, usually of the same type.

    A value of another type is rejected by validation before it reaches the code under test.
    """
    if rng.random() < 0.2 or not isinstance(value, str | int | float):
        return json.loads(
            json.dumps(
                rng.choice(
                    rng.choice(
                        [EDGE_CASE_STRUCTURES, EDGE_CASE_STRUCTURES, EDGE_CASE_NUMBERS, EDGE_CASE_STRINGS]
                    )
                )
            )
        )
    if not isinstance(value, str):
        return rng.choice(EDGE_CASE_NUMBERS)
    if value[:4].isdigit() and value[4:5] == "-":
        return rng.choice(EDGE_CASE_DATES)
    return rng.choice(["", value]) + rng.choice(EDGE_CASE_STRINGS)
