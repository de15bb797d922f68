"""What is done to a trainer, and the checks of its settings."""
