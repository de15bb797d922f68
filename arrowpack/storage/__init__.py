"""What a job writes: its destination and its manifest, and the readers of that output."""
