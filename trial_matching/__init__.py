"""Prescreening of the patients in a FHIR bulk export for clinical trials.

`trial/` parses trial files into the predicates of `criteria/`. `screening` evaluates a shard of patients in a
worker, using `risk_scoring`. `result_store` collects the rows and selects the lowest-risk fraction.
`writers`, `report` and `worklist` write the outputs, and `pipeline` runs these steps.
"""
