"""From packed rows to the inputs of a model."""
