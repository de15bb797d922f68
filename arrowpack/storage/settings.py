"""The options of a job, as they are stored in manifests and footers, and hashed into part keys."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from arrowpack.errors import NewerFormatError
from arrowpack.options import OVERFLOWS, STRATEGIES, Options, parse_window
from arrowpack.util.checks import column_names, integer, one_of, share

_FORMAT_1_OPTIONS = (
    *("seq_length", "strategy", "column", "overflow", "keep_last", "position_ids"),
    *("position_start", "carry", "row_index", "max_sequences", "group_by", "align", "pad"),
    *("pad_values", "seed", "window", "shard_size", "columns", "transform"),
)
"""These are always stored, in this order. Never change it: part keys depend on it."""
_OF_SOURCES = {"eos": int, "bos": int, "dtype": str, "separator": str, "repacked": dict}
"""The types of the settings that say how the source files become rows."""
TRAIN = "train"
VALIDATION = "validation"
SPLITS = (TRAIN, VALIDATION)
RULES = "rules"
"""The key for the version of the rules by which rows are read. A text job has it in `transform`."""
CURRENT_RULES = 4
_RULES_OF_RELEASE_3 = 2
_RULES_OF_RELEASE_4 = 3
_RELEASES = {1: "0.2", 2: "0.3", 3: "0.4"}
"""The last release with each earlier version of the rules."""


@dataclass(frozen=True)
class Settings:
    """All that decides a job's output, besides its inputs."""

    options: Options
    window: int | None
    """None plans the whole corpus at once."""
    shard_size: int
    columns: tuple[str, ...] | None = None
    transform: dict[str, Any] | str | None = None
    """How text was tokenised. Release 0.1.0 stored a string, which can only be compared."""
    splits_files: bool = True
    """Whether a JSON or IPC file can fill several shards. It is False for jobs of release 0.1.0."""
    holdout: float | None = None
    split: str | None = None
    """With a holdout, which of `SPLITS` this output is."""
    rules: int = CURRENT_RULES
    """The version of the rules by which the job reads its rows. A user can't set it."""
    eos: int | None = None
    bos: int | None = None
    dtype: str | None = None
    separator: str | None = None
    repacked: dict[str, Any] | None = None
    """If the source is packs: the tokenizer of their jobs, and how many sequences those split."""

    @property
    def text(self) -> dict[str, Any] | None:
        """How the job tokenised text, if it did and recorded that."""
        return self.transform if isinstance(self.transform, dict) else None

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        """The record of the tokenizer that made the ids, in this job or in an earlier one."""
        record = self.text or self.repacked
        return record if record and "tokenizer_sha256" in record else None

    @property
    def old_release(self) -> str | None:
        """The release that began this job, if it read some rows in another way than this one."""
        return _RELEASES.get(self.rules)

    @property
    def has_early_defaults(self) -> bool:
        """Up to release 0.3, a job truncated chats, didn't shuffle, and kept untrained packs."""
        return self.rules < _RULES_OF_RELEASE_4

    @property
    def split_size(self) -> int | None:
        """What `Corpus.open` takes as `shard_size`."""
        return self.shard_size if self.splits_files else None

    def identity(self) -> dict[str, Any]:
        """`to_json` without the tokenizer's name: a job knows its tokenizer by content."""
        return self._without_tokenizer_name().to_json()

    def _without_tokenizer_name(self) -> Settings:
        if not self.text:
            return self
        text = {name: value for name, value in self.text.items() if name != "revision"}
        return replace(self, transform=text | {"tokenizer": None})

    def to_json(self) -> dict[str, Any]:
        """The stored form. An option that format 1 lacked is left out while it has its default.

        A job without that option then keeps its part keys, and older releases can read it.
        """
        values = self._values()
        default_options = type(self.options)(self.options.seq_length)
        defaults = Settings(default_options, self.window, self.shard_size)._values()
        later = values.keys() - set(_FORMAT_1_OPTIONS)
        used = sorted(name for name in later if values[name] != defaults[name])
        return {name: values[name] for name in (*_FORMAT_1_OPTIONS, *used)}

    def _values(self) -> dict[str, Any]:
        options = replace(self.options, overflow=self.options.overflow or "truncate")
        values = {**options.to_json(), **vars(self), "window": self.window or "all"}
        del values["options"], values["splits_files"], values["rules"]
        return dict(json.loads(json.dumps(values)))

    @classmethod
    def from_json(
        cls, stored: Mapping[str, Any], splits_files: bool, rules: int | None
    ) -> Settings:
        _require_known(stored)
        values = dict(stored)
        window = parse_window("window", values.pop("window"))
        shard_size = integer("shard_size", values.pop("shard_size"), 1)
        columns = values.pop("columns")
        transform = values.pop("transform")
        holdout = split = None
        if "holdout" in values:
            holdout = share("holdout", values.pop("holdout"))
            split = one_of("split", values.pop("split"), SPLITS)
        of_sources = {
            name: _typed(name, values.pop(name)) for name in _OF_SOURCES if name in values
        }
        options = Options.parse(values.pop("seq_length"), values.pop("strategy"), values)
        kept = None if columns is None else column_names("columns", columns)
        if isinstance(transform, dict):
            rules = integer(RULES, transform.get(RULES, 1), 1)
            options = replace(options, needs_targets=rules >= _RULES_OF_RELEASE_4)
        rules = integer(RULES, rules or _RULES_OF_RELEASE_3, 1)
        settings = cls(
            options, window, shard_size, kept, transform, splits_files, holdout, split, rules
        )
        return replace(settings, **of_sources)

    def difference(self, earlier: Settings) -> str | None:
        """Describe the first setting that differs from the earlier job's, if one does."""
        now = self._without_tokenizer_name()._values()
        before = earlier._without_tokenizer_name()._values()
        if self.text and earlier.text:  # compare the options of tokenising one by one
            now = now.pop("transform") | now
            before = before.pop("transform") | before
        if now.get("tokenizer_sha256") != before.get("tokenizer_sha256"):
            return "it used another tokenizer, or the tokenizer's files have changed"
        for name in now | before:
            if now.get(name) != before.get(name):
                return f"{name} was {before.get(name)!r:.80}, and is now {now.get(name)!r:.80}"
        return None


def _typed(name: str, value: Any) -> Any:
    if not isinstance(value, _OF_SOURCES[name]):
        raise TypeError(f"{name} is {value!r:.80}")
    return value


def _require_known(stored: Mapping[str, Any]) -> None:
    known = {field.name for owner in (Options, Settings) for field in fields(owner)}
    unknown = [f"the option {name!r}" for name in stored if name not in known]
    for name, choices in (("strategy", STRATEGIES), ("overflow", OVERFLOWS)):
        if isinstance(stored.get(name), str) and stored[name] not in choices:
            unknown.append(f"the {name} {stored[name]!r}")
    if unknown:
        raise NewerFormatError(
            f"The job used {unknown[0]}, which this release doesn't have. To read it, upgrade "
            "arrowpack."
        )
