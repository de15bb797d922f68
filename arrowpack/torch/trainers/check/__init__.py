"""`check=True`: one real batch through the trainer's own loss, with and without packing."""
