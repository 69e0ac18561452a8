"""The `covid-risk` service: intensive care and death during a COVID-19 stay."""
