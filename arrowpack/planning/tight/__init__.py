"""`tight`: as few packs as can be found, by a search over the histogram of sizes.

A *kind* is the place of a size in the histogram, longest first. A *pattern* is the kinds in a pack.
"""
