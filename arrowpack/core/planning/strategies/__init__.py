"""One module per strategy. Each is a function from `Items` to an `Assignment`."""
