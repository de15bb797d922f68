"""Reading packed folders for training: order, mixing and a cache of row groups. No torch."""
