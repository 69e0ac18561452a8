"""One patient's resources as typed records, and what was known of them at an index time."""
