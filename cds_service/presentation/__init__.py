"""The presentation of results, and its renderers for a card and a FHIR note.

Use cases produce plain text and template strings. Only renderers escape text.
"""
