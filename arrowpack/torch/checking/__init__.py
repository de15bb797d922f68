"""Trials on the user's model, which prove that packing changes no output."""
