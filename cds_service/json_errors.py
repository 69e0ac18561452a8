"""Error messages for input files that are not valid JSON."""

import re

# A pattern for the start of each other format, and the diagnosis to report.
_OTHER_FORMATS = {
    r"\Z": "is empty",
    r"<": "is XML or HTML. Ask the FHIR server for JSON",
    r"\{[^\n]*\}\s*\n\{": "is NDJSON, as in a bulk export. Give one patient's Bundle",
    r"[^{\[\n][^\n]*[,;\t]": "looks like a CSV table. Give a FHIR Bundle in JSON",
}


def describe_json_error(file_name: str, text: str, error: Exception) -> str:
    """Return a message that explains why `text`, the content of `file_name`, is not JSON."""
    text = text.strip()
    cause = next((cause for pattern, cause in _OTHER_FORMATS.items() if re.match(pattern, text)), None)
    if not cause and text.startswith("{") and "truncated" in str(error):
        cause = "is cut off before the end of its JSON. Export or download it again"
    return f"{file_name} {cause or f'is not a UTF-8 JSON object: {error}'}."
