"""The `verify` job."""
