"""EEG report events: from a Subscription's notification to a stored reading."""
