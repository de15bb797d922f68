"""Refuses folders whose data files don't give the right rows.

These are tables with a log, caches of `datasets`, unfinished jobs, and folders with several splits.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from arrowpack.errors import InvalidValueError
from arrowpack.sources import DOCUMENTS, format_of
from arrowpack.sources.locations import Listing

UNFINISHED = "UNFINISHED.parquet"
"""A folder holds this file while it is being written. No reader can open it, and its name sorts
before the parts, so a stream fails before its first row."""

_TABLES = {
    r"(.*?)/_delta_log(/|$)": "a Delta table",
    r"(.*?)/metadata/[^/]*\.metadata\.json(\.gz)?$": "an Iceberg table",
    r"(.*?)/\.hoodie(/|$)": "a Hudi table",
}
_CACHE_FILE = re.compile(r"cache-([0-9a-f]{16})[^/]*\.arrow$")
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|validation|valid|val|dev|eval|holdout|heldout)(?:ing|set|data)?(?![a-z])",
    re.IGNORECASE,
)


def refuse_tables(paths: Iterable[str], data: Sequence[str]) -> None:
    """Refuse Delta, Iceberg and Hudi tables.

    `paths` are all that is in or beside the source, hidden names too.
    """
    for pattern, name in _TABLES.items():
        roots = {found[1] for path in paths if (found := re.match(pattern, path))}
        for root in sorted(roots):
            if any(path.startswith(f"{root}/") and path.endswith(".parquet") for path in data):
                raise InvalidValueError(
                    f"{root} is {name}. Its files also hold rows that were deleted or replaced. "
                    "Read it with its own library, and write plain Parquet or pass its batches to "
                    "arrowpack.pack_stream."
                )


def refuse_caches(source: str, data: Sequence[str]) -> None:
    """Refuse a cache of `datasets`. Each `map` writes all rows again, under a new fingerprint."""
    # None stands for the files that aren't cache files.
    versions = {found[1] if found else None for found in map(_CACHE_FILE.search, data)}
    if len(versions) > 1:
        raise InvalidValueError(
            f"{source} holds cache files of the datasets library, so its rows are there more than "
            "once. Write the dataset with save_to_disk or to_parquet, or use pack_dataset."
        )


def refuse_unfinished(paths: Iterable[str]) -> None:
    for path in paths:
        folder, _, name = path.rpartition("/")
        if name == UNFINISHED:
            raise InvalidValueError(
                f"The job that writes {folder} isn't finished: the folder holds {UNFINISHED}. "
                "Wait for that job, or run its command again."
            )


class _Word(NamedTuple):
    """The last word of a path that names a split, and the text around it."""

    split: str
    before: str
    text: str
    after: str

    @property
    def is_whole_name(self) -> bool:
        """As in `test.txt`, `test-01.txt` or `test/a.txt`."""
        starts_name = re.search(r"(^|[/=])$", self.before)
        return bool(starts_name and re.match(r"[-_\d]*[./]", self.after))


def refuse_mixed_splits(listing: Listing, names: Sequence[str]) -> None:
    """Refuse a folder or glob that has test or validation files beside others."""
    words = {name: word for name in names if (word := _word_in(name))}
    if words and format_of(names[0], DOCUMENTS):
        words = _without_titles(words)
    splits = {word.split for word in words.values()}
    unnamed = [name for name in names if name not in words]
    # A file whose name has no split counts as training data.
    all_splits = splits | {"train"} if unnamed else splits
    if len(all_splits) < 2:
        return

    if unnamed and "train" not in splits:
        example = next(iter(words))
        problem = (
            f"files of the split {' and '.join(sorted(splits))}, such as {example}, and others"
        )
        choice = f"For the others, name {listing.sources_for(unnamed, names)}"
    else:
        split = "train" if "train" in splits else min(splits)
        split_files = [name for name, word in words.items() if word.split == split]
        problem = f"files of the splits {' and '.join(sorted(splits))}"
        globs = _globs(words[split_files[0]])
        choice = f"For {split}, name {listing.sources_for(split_files, names, globs)}"
    raise InvalidValueError(
        f"{listing.source} has {problem}, which shouldn't be mixed. {choice} as the source. "
        "To mix them, give each split or each file as a source of its own."
    )


def _word_in(name: str) -> _Word | None:
    found = list(_SPLIT.finditer(name))
    if not found:
        return None
    last = found[-1]
    return _Word(last[1].lower(), name[: last.start()], last[0], name[last.end() :])


def _without_titles(words: dict[str, _Word]) -> dict[str, _Word]:
    """The words that name a split, without those that are part of a document's title.

    Documents are named for their subject, as `ch11-03-test-organization.md` is.
    So a word counts only if it is a whole name, or if two names differ in it alone.
    """
    uses = Counter((word.before, word.after) for word in words.values())
    words = {
        name: word
        for name, word in words.items()
        if word.is_whole_name or uses[word.before, word.after] > 1
    }
    if any(word.split == "train" for word in words.values()):
        return words
    # Many manuals have a `testing.md` or a `dev/` folder.
    return {name: word for name, word in words.items() if ".md" not in word.after.lower()}


def _globs(word: _Word) -> list[str]:
    """Globs that may match all files of this word's split."""
    if word.after.startswith("/"):
        return [f"{word.before}{word.text}/**", f"**/{word.text}/**"]
    rest = "*/**" if "/" in word.after else "*"
    return [f"{word.before}{word.text}{rest}", f"*{word.text}{rest}", f"**/*{word.text}{rest}"]
