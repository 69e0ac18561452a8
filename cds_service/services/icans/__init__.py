"""The `icans-risk` service: neurotoxicity after CAR-T or a T-cell engager."""
