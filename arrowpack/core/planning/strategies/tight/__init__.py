"""`tight`: as few packs as can be found, by a search over the histogram of sizes.

A *size index* is the position of a size in the histogram, longest first. A *pattern* lists the size
indices of the items in one pack.
"""
