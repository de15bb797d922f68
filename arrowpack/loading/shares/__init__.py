"""The order of a `PackedDataset` that has a dict of shares, or `tokens`.

`Mix` replaces it for new runs. It stays because saved loader states refer to it, so it must never
change.
"""
