"""Lengths in, packs out. Nothing here knows of Arrow or touches a token."""
