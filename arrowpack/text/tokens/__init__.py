"""From text to token ids and loss masks."""
