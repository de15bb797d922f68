"""From rows of text and chats to tokens and loss masks. `transformers` is imported when used."""
