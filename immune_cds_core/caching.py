"""A cache for functions of chart text, whose keys may be as long as a request."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

MAX_KEY_CHARACTERS = 2**21


def cache_with_size_limit[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache `function`, and clear the cache when its keys exceed `MAX_KEY_CHARACTERS` in total.

    Keys are measured only on a miss, so a hit has no extra cost.
    """
    character_count = 0

    @lru_cache(maxsize=8192)
    def cached_function(*arguments: Any) -> Any:
        nonlocal character_count
        if character_count > MAX_KEY_CHARACTERS:
            cached_function.cache_clear()
            character_count = 0
        character_count += len(repr(arguments))
        return function(*arguments)

    return cast(Function, cached_function)
