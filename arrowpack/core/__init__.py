"""The transform: plan packs from lengths, and then copy each column once."""
