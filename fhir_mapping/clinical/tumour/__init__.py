"""The cancer: its type, stage, biomarkers, course and lines of therapy."""
