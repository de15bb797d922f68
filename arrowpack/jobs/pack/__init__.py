"""The `pack` job."""
