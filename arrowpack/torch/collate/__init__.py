"""From packed rows to a batch, and from a batch's outputs to those of each sequence."""
