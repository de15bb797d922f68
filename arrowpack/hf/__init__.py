"""The adapter for Hugging Face `datasets`, which is imported only when it is used."""
