"""The safety rules of an ongoing course of a checkpoint inhibitor, for `ici-monitor` and for later doses."""
