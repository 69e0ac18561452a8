"""Splitting of a long search into date slices.

The boundaries affect only speed, because the slices always cover the whole window. Servers page in different
orders: Oracle sends the newest first, Epic sends vital signs one type at a time and counts only the current
page in `total`, and others sort by id.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME

TARGET_PAGE_FILL = 0.8  # the fraction of a page per slice, so that a slice seldom needs a second page
ONE_DAY = timedelta(days=1)


class TimeWindow(NamedTuple):
    """The half-open interval from `start` to `end`."""

    start: datetime = MIN_DATETIME
    end: datetime = MAX_DATETIME

    def excludes(self, time: datetime) -> bool:
        """Return whether `time` is outside the window in every time zone that a server might assume."""
        return not self.start - ONE_DAY <= time <= self.end + ONE_DAY


ALL_TIME = TimeWindow()


def split_window(
    window: TimeWindow, dates: Sequence[datetime], page_count: float, slice_count: int, now: datetime
) -> list[TimeWindow]:
    """Return about `slice_count` slices of `window`, newest first.

    `dates` are the dates already read, in the server's order, and represent about `page_count` pages. Return
    an empty list if they do not show where to split.
    """
    if len(set(dates)) < 2:
        return []
    sorted_dates = sorted(dates)
    if dates in (sorted_dates, sorted_dates[::-1]):
        # The unread records lie beyond the last date, and probably start as dense as the last ones read.
        last_date = dates[-1]
        far_bound = min(window.end, now) if dates == sorted_dates else window.start
        span = 2 * (last_date - dates[(len(dates) - 1) // 2]) or last_date - dates[0]
        if not (step := span * TARGET_PAGE_FILL / page_count):
            return []
        read_slice_count = ceil(page_count / TARGET_PAGE_FILL)
        boundaries = [
            *_get_quantiles(sorted_dates, read_slice_count),
            last_date,
            *_extrapolate_boundaries(last_date, step, far_bound, slice_count - read_slice_count),
        ]
    else:
        boundaries = _get_quantiles(sorted_dates, slice_count)
    rounded_times = {boundary.replace(microsecond=0) for boundary in boundaries}
    inner_boundaries = sorted(time for time in rounded_times if window.start < time < window.end)
    slices = [TimeWindow(*bounds) for bounds in pairwise([window.start, *inner_boundaries, window.end])]
    return slices[::-1] if inner_boundaries else []


def _get_quantiles(sorted_dates: Sequence[datetime], interval_count: int) -> list[datetime]:
    return [sorted_dates[len(sorted_dates) * index // interval_count] for index in range(1, interval_count)]


def _extrapolate_boundaries(
    start: datetime, step: timedelta, far_bound: datetime, slice_count: int
) -> list[datetime]:
    """Return boundaries from `start` towards `far_bound`, at growing intervals.

    The intervals grow because a burst of results says little about the density of the rest.
    """
    max_steps = (far_bound - start) / step
    if far_bound == MIN_DATETIME:
        max_steps = min(max_steps, max(4 * slice_count, 30 * ONE_DAY / abs(step)))
    growth = max(max_steps / max(slice_count, 1), 1)
    offsets = (index * growth ** (index / slice_count) for index in range(1, slice_count))
    return [start + step * offset for offset in offsets if offset < max_steps]
