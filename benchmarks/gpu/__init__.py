"""Training steps on a GPU, in half precision, with random weights. It needs no download."""
