"""The functions that users call: `distribute`, `explain`, `verify` and `infer_into`."""
