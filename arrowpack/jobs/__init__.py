"""Jobs over files of any size: one module or folder per command, and what they share."""
