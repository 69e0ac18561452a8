"""The `ici-risk` service: risks when a checkpoint inhibitor is signed."""
