"""Strategies for items that have a size in each of several budgets."""
