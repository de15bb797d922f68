"""Sources, destinations, the manifest, and a read-only view of packed output."""
