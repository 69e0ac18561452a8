"""The cards of whole simulated courses, compared with each call's expected answer.

Usage: python -m benchmarks.courses COURSES.ndjson
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import immune_cds


def iter_calls(path: Path) -> Iterator[tuple[str, dict, list[dict]]]:
    """Yield the name, the call and the cards of each call in the courses at `path`."""
    for course in map(json.loads, path.read_text().splitlines()):
        for call in course["calls"]:
            resources = [course["patient"]]
            for record in course["records"]:
                update = record.get("update")
                if record["day"] <= call["day"]:
                    is_updated = update and update["day"] <= call["day"]
                    resources.append(record["resource"] | (update["fields"] if is_updated else {}))
            bundle = {"resourceType": "Bundle", "entry": [{"resource": resource} for resource in resources]}
            index_time = datetime.fromisoformat(course["start"]) + timedelta(call["day"])
            cards = immune_cds.cards(bundle, order=call.get("order") or [], as_of=index_time)
            yield f"{course['name']}, day {call['day']}", call, cards


def main(path: Path) -> None:
    call_counts, warning_counts, critical_counts = Counter(), Counter(), Counter()
    for name, call, cards in iter_calls(path):
        expected = call["expected"]
        warnings = [card for card in cards if card["indicator"] != "info"]
        text = "\n".join(f"{card['summary']}\n{card['detail']}" for card in warnings)
        has_warning = bool(warnings and re.search(call.get("pattern") or "", text))
        call_counts[expected] += 1
        warning_counts[expected] += has_warning
        critical_counts[expected] += any(card["indicator"] == "critical" for card in warnings)
        if expected != "either" and has_warning != (expected == "warn"):
            print(f"{name}: expected {expected}; got {[card['summary'] for card in cards]}")
    for expected, count in call_counts.items():
        print(
            f"{expected}: {warning_counts[expected]} of {count} warn, {critical_counts[expected]} as critical"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
