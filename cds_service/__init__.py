"""The CDS Hooks service, its SMART app and its pages."""
