"""Bulk Data manifests of versions 1 to 4, and the files that they list but the export lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from fhir_mapping.fhir.elements import Link

OUTCOMES = "OperationOutcome"
DELETIONS = "deletions"
MIXED_TYPES = "mixed types"
MANIFEST_PAGES = "further manifest pages"
# A missing file of one of these kinds may concern any resource type.
UNTYPED_FILE_KINDS = (OUTCOMES, DELETIONS, MIXED_TYPES, MANIFEST_PAGES)


class ManifestFile(Struct, frozen=True):
    type: str = ""  # empty if the export was requested with `organizeOutputBy`
    url: str = ""
    count: int | None = None


class Manifest(Struct, frozen=True, rename="camel"):
    transaction_time: str = ""  # the same on every page of one manifest
    output: tuple[ManifestFile, ...] = ()
    deleted: tuple[ManifestFile, ...] = ()
    error: tuple[ManifestFile, ...] = ()
    outcome: tuple[ManifestFile, ...] = ()  # the name of `error` from version 4
    link: tuple[Link, ...] = ()


def count_listed_resources(manifests: Iterable[Manifest]) -> Counter[str]:
    """Return the sum of `output.count` for each resource type, or for `MIXED_TYPES`."""
    counts: Counter[str] = Counter()
    for manifest in manifests:
        for file in manifest.output:
            counts[file.type or MIXED_TYPES] += file.count or 0
    return counts


def find_missing_files(
    manifests: Sequence[Manifest], file_counts: Counter[str], resource_counts: Mapping[str, int]
) -> list[str]:
    """Return the resource type, or the member of `UNTYPED_FILE_KINDS`, of each unread listed file.

    `file_counts` and `resource_counts` give what was read. Files are compared by count, because download
    clients rename them. A typed file with a `count` is left to `count_listed_resources`.
    """
    output_files = [file for manifest in manifests for file in manifest.output]
    listed_counts = Counter(file.type for file in output_files if file.type and file.count is None)
    for manifest in manifests:
        listed_counts[OUTCOMES] += sum(file.count != 0 for file in manifest.error + manifest.outcome)
        listed_counts[DELETIONS] += sum(file.count != 0 for file in manifest.deleted)
    missing_counts = listed_counts - file_counts
    untyped_files = [file for file in output_files if not file.type and file.count != 0]
    missing_counts[MIXED_TYPES] = _count_missing_untyped_files(
        untyped_files, file_counts[MIXED_TYPES], resource_counts
    )
    missing_counts[MANIFEST_PAGES] = _count_missing_pages(manifests)
    return list(missing_counts.elements())


def _count_missing_untyped_files(
    files: Sequence[ManifestFile], file_count: int, resource_counts: Mapping[str, int]
) -> int:
    """Return how many of `files`, which have no resource type, were not read.

    Each block of such a file has a Parameters header, which its `count` may or may not include.
    """
    listed_count = sum(file.count or 0 for file in files)
    read_count = sum(count for name, count in resource_counts.items() if name not in (OUTCOMES, "Bundle"))
    header_count = resource_counts.get("Parameters", 0)
    if all(file.count for file in files) and read_count - header_count >= listed_count:
        return 0
    return max(len(files) - file_count, int(read_count < listed_count))


def _count_missing_pages(manifests: Iterable[Manifest]) -> int:
    """Return the number of manifests that lack a page.

    A page does not state its own URL, but a complete manifest has one more page than it has `next` links.
    """
    page_counts: Counter[str] = Counter()
    next_urls: dict[str, set[str]] = defaultdict(set)
    for manifest in manifests:
        page_counts[manifest.transaction_time] += 1
        urls = {link.url for link in manifest.link if link.relation == "next"}
        next_urls[manifest.transaction_time] |= urls
    return sum(len(urls) >= page_counts[time] for time, urls in next_urls.items())
