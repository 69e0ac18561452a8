"""The database: the audit trail, EEG reports, tokens and sessions."""
