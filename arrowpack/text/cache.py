"""What is slow to set up for a tokenizer. The batches and tasks of one process share it."""

from __future__ import annotations

import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from arrowpack.text.chat.renderer import ChatRenderer
from arrowpack.text.options import TextOptions
from arrowpack.text.tokens.engines import new_engine
from arrowpack.text.tokens.masks import Masker
from arrowpack.text.tokens.tokenizer import Tokenizer


class TokenizerCache:
    """It owns a copy of the tokenizer, since the caller may change the original."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = owned = tokenizer.owned()
        self.masker = lru_cache(2)(lambda engine: Masker(new_engine(owned, engine)))
        self.renderer = lru_cache(4)(partial(ChatRenderer, owned))
        self.loaded_from: object = None


_latest: list[TokenizerCache] = []


def cache_for(tokenizer: Tokenizer) -> TokenizerCache:
    for cache in _latest:
        if _identity(cache.tokenizer) == _identity(tokenizer):
            return cache
    _latest[:] = [cache := TokenizerCache(tokenizer)]
    return cache


def load_cached(given: Any, options: TextOptions) -> Tokenizer:
    """`Tokenizer.load`, unless `given` is unchanged since the last call."""
    state: object = None
    if isinstance(given, str | os.PathLike):
        files = sorted(Path(given).iterdir()) if Path(given).is_dir() else []
        state = [(path.resolve(), path.stat().st_mtime_ns) for path in files]
    elif hasattr(type(given), "added_tokens_decoder"):
        state = len(given), given.special_tokens_map, str(given.chat_template), given.encode("a")
    state = state, options.revision, options.trust_remote_code
    for cache in _latest:
        if cache.loaded_from == (given, state):
            return cache.tokenizer
    cache = cache_for(Tokenizer.load(given, options.revision, options.trust_remote_code))
    cache.loaded_from = given, state
    return cache.tokenizer


def _identity(tokenizer: Tokenizer) -> object:
    return tokenizer.sha256, tokenizer.name, type(tokenizer.auto)
