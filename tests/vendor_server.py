"""A simulated FHIR server with paging, latency and the search restrictions of Epic and Oracle."""

import json
import random
import threading
import time
from urllib.parse import urlencode

from werkzeug import Response

from fhir_mapping.fhir.times import MAX_DATETIME, MIN_DATETIME, parse_end_time, parse_start_time
from tests.servers import FHIR_JSON
from tests.serving import NOW

# Oracle sorts newest first, and Epic groups by code. Other servers sort by their own ids.
SORT_ORDERS = ("newest", "by-kind", "oldest", "shuffled")

_SUPPORTED_PARAMETERS = {"patient", "category", "code", "status", "intent", "date", "_count", "offset"}


def get_time_span(resource):
    """Return the first and last instant of a resource's date, or None if it has no date."""
    period = resource.get("effectivePeriod", {})
    start = resource.get("effectiveDateTime") or period.get("start") or resource.get("authoredOn")
    end = resource.get("effectiveDateTime") or period.get("end")
    return start and (
        parse_start_time(start, NOW.tzinfo),
        parse_end_time(end or "", NOW.tzinfo) or MAX_DATETIME,
    )


def is_unsupported_search(request):
    resource_type = request.path.removeprefix("/fhir/")
    query = request.args
    dates = query.getlist("date")
    return (
        "patient" not in query
        or not query.keys() <= _SUPPORTED_PARAMETERS
        or (resource_type == "Observation" and not query.keys() & {"category", "code"})
        or (resource_type not in ("Observation", "DiagnosticReport") and query.keys() & {"code", "date"})
        or int(query.get("_count", 0)) > (100 if resource_type == "DiagnosticReport" else 200)
        or [date[:2] for date in dates] not in ([], ["ge"], ["lt"], ["ge", "lt"])
        or len({"T" in date for date in dates}) > 1
    )


class VendorServer:
    """A handler that serves a mock server's resources in pages.

    If `total` is false, a page's total counts only that page, as in Epic.
    """

    def __init__(self, mock, resources, page=100, order="newest", total=True, seconds=0.0):
        self._mock = mock
        self._page_size = page
        self._sort_order = order
        self._has_full_total = total
        self._latency_seconds = seconds
        self._matches = {}
        self._lock = threading.Lock()
        self._active_request_count = 0
        self.max_concurrent_requests = 0
        mock.reset(resources)
        mock.add_route("", self)

    def __call__(self, request):
        response_time = time.monotonic() + self._latency_seconds
        with self._lock:
            self._active_request_count += 1
            self.max_concurrent_requests = max(self.max_concurrent_requests, self._active_request_count)
        response = self._search(request) if request.args else self._mock.read_or_search(request)
        time.sleep(max(response_time - time.monotonic(), 0))
        with self._lock:
            self._active_request_count -= 1
        return response

    def _search(self, request):
        if is_unsupported_search(request):
            return 400
        matches = self._find_all_matches(request)
        if date_bounds := {
            date[:2]: parse_start_time(date[2:], NOW.tzinfo) for date in request.args.getlist("date")
        }:
            low = date_bounds.get("ge", MIN_DATETIME)
            high = date_bounds.get("lt", MAX_DATETIME)
            matches = [
                (time_span, text)
                for time_span, text in matches
                if time_span and time_span[1] >= low and time_span[0] < high
            ]
        start = int(request.args.get("offset", 0))
        end = start + min(self._page_size, int(request.args.get("_count", 50)))
        query = [pair for pair in request.args.items(multi=True) if pair[0] != "offset"]
        link = {"relation": "next", "url": f"{request.base_url}?{urlencode([*query, ('offset', end)])}"}
        page = [text for _, text in matches[start:end]]
        bundle_fields = {
            "resourceType": "Bundle",
            "type": "searchset",
            "total": len(matches if self._has_full_total else page),
        }
        bundle_fields |= {"link": [link]} if end < len(matches) else {}
        return Response(
            f'{json.dumps(bundle_fields)[:-1]}, "entry": [{",".join(page)}]}}', mimetype=FHIR_JSON
        )

    def _find_all_matches(self, request):
        key = request.path, *map(request.args.get, ("patient", "category", "code", "intent"))
        if key not in self._matches:
            matches = [entry["resource"] for entry in self._mock.read_or_search(request).get("entry", ())]
            matches.sort(
                key=lambda resource: get_time_span(resource) or (MIN_DATETIME,),
                reverse=self._sort_order != "oldest",
            )
            if self._sort_order == "by-kind":
                matches.sort(key=lambda resource: json.dumps(resource.get("code")))
            elif self._sort_order == "shuffled":
                random.Random(0).shuffle(matches)
            self._matches[key] = [
                (get_time_span(resource), json.dumps({"resource": resource})) for resource in matches
            ]
        return self._matches[key]
