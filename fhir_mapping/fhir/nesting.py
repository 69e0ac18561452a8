"""The limit on JSON nesting depth.

Decoders stop only at a stack overflow, which is far deeper. Every request is checked, so the check uses
bitmasks with one bit per byte, 64 bytes at a time.
"""

import numpy as np
from numpy.typing import NDArray

MAX_NESTING_DEPTH = 1000

# The comparisons of one chunk, and the masks of one block, fit in the CPU cache.
_CHUNK_BYTES = 2**17
_BLOCK_BYTES = 2**20


def is_too_deep(document: bytes) -> bool:
    """Return whether the JSON `document` is nested deeper than `MAX_NESTING_DEPTH`.

    The depth is checked every 64 bytes, so up to 32 further levels can go undetected.
    """
    if len(document) <= MAX_NESTING_DEPTH:
        return False
    data = np.frombuffer(document, np.uint8)
    has_escapes = b"\\" in document
    depth = 0
    was_in_string = False
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        string_mask, opening_mask, closing_mask, backslash_mask = _build_masks(block, has_escapes)
        if has_escapes:
            escaped_mask = backslash_mask << 1
            escaped_mask[1:] |= backslash_mask[:-1] >> 63
            escaped_mask[0] |= document.endswith(b"\\", 0, start)
            if (escaped_mask & backslash_mask).any():  # a pair of backslashes escapes nothing else
                return is_too_deep(document.replace(b"\\\\", b""))
            string_mask &= ~escaped_mask
        # A byte is inside a string if an odd number of quotes precede it: in its word, then in earlier ones.
        string_mask[0] ^= was_in_string
        for shift in (1, 2, 4, 8, 16, 32):
            string_mask ^= string_mask << shift
        string_mask[1:] ^= -np.bitwise_xor.accumulate(string_mask[:-1] >> 63)
        non_string_mask = ~string_mask
        depth_changes = np.bitwise_count(opening_mask & non_string_mask)
        depth_changes -= np.bitwise_count(closing_mask & non_string_mask)
        depths = depth_changes.view(np.int8).cumsum(dtype=np.int32)
        if depth + int(depths.max()) > MAX_NESTING_DEPTH:
            return True
        depth += int(depths[-1])
        was_in_string = bool(string_mask[-1] >> 63)
    return False


def _build_masks(block: NDArray[np.uint8], has_escapes: bool) -> NDArray[np.uint64]:
    """Return the bitmasks of quotes, opening brackets, closing brackets and backslashes in `block`."""
    masks = np.zeros((4, -(-len(block) // 64) * 8), np.uint8)
    for start in range(0, len(block), _CHUNK_BYTES):
        chunk = block[start : start + _CHUNK_BYTES]
        folded_chunk = chunk | 0x20  # square brackets become braces
        searches = [(chunk, '"'), (folded_chunk, "{"), (folded_chunk, "}")]
        if has_escapes:
            searches.append((chunk, "\\"))
        for mask, (data, character) in zip(masks, searches, strict=False):
            bits = np.packbits(data == ord(character), bitorder="little")
            mask[start // 8 : start // 8 + len(bits)] = bits
    return masks.view("<u8")
