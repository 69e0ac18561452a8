"""Episode detection: when each use case applies, and the features that its episode determines."""
