"""Files that hold one flat array of token ids.

An index beside the file says where each document starts (`indexed.py`), or else a marker among the
ids does (`flat.py`).
"""
