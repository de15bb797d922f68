"""`enable_packing`: a model that computes only real tokens, and each shared prefix once."""
