"""The Arrow side: checking columns, and copying pieces out of them."""
