"""Monitoring from the audit trail: exports, the monitoring report and drift."""
