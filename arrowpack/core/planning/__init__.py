"""Lengths in, packs out. Nothing here uses Arrow or reads a token."""
