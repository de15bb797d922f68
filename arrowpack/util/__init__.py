"""Small helpers that know nothing of packing."""
