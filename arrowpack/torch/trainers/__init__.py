"""`enable_packing` on a whole trainer. Importing a module of this folder imports transformers."""
