"""Jobs over files: packing, unpacking, verifying and surveying corpora of any size."""
