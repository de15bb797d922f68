"""Chats: reading messages, rendering them, and finding the turns of the assistant."""
