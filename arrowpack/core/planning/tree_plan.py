"""Assigning pieces to tree packs."""
