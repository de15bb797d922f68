"""Giving each file's format the settings that say how the file becomes rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from arrowpack.errors import Arg, InvalidValueError
from arrowpack.sources.base import File, Format
from arrowpack.sources.ids.flat import FlatIds
from arrowpack.sources.ids.indexed import IndexedIds
from arrowpack.sources.parquet import Parquet
from arrowpack.sources.pieces import PackedPieces
from arrowpack.sources.separated import SeparatedText
from arrowpack.sources.text import TextFile
from arrowpack.storage.settings import Settings


def token_files(files: Sequence[File], settings: Settings) -> list[File]:
    """The files of a job on token ids. An option that no file uses is an error."""
    if settings.eos is not None and settings.bos is not None:
        raise InvalidValueError(
            *("One id is enough to find the documents. Pass ", Arg("eos", settings.eos)),
            *(" without ", Arg("bos"), "."),
        )
    _require_use(files, FlatIds, "eos", settings.eos)
    _require_use(files, FlatIds, "bos", settings.bos)
    _require_use(files, (FlatIds, IndexedIds), "dtype", settings.dtype)

    def for_job(file_format: Format) -> Format:
        match file_format:
            case FlatIds():
                return FlatIds(settings.eos, settings.bos, settings.dtype)
            case IndexedIds():
                return replace(file_format, dtype=settings.dtype)
            case Parquet() if settings.repacked is not None:
                return PackedPieces()
        return file_format

    return [replace(file, format=for_job(file.format)) for file in files]


def _require_use(
    files: Sequence[File], formats: type | tuple[type, ...], name: str, value: object
) -> None:
    if value is not None and not any(isinstance(file.format, formats) for file in files):
        raise InvalidValueError(
            *(Arg(name, value), " is for flat files of ids, but the source has none: "),
            f"{files[0].name} says itself where its sequences end. Leave the option out.",
        )


def text_files(files: Sequence[File], settings: Settings) -> list[File]:
    """The files of a job that tokenises. A separator must occur in one of them at least."""
    if settings.separator is None:
        return list(files)
    separated = SeparatedText(settings.separator)
    documents = [file for file in files if isinstance(file.format, TextFile)]
    if not any(map(separated.occurs_in, documents)):
        raise InvalidValueError(
            *("No .txt or .md file of the source holds the ", Arg("separator", settings.separator)),
            ". Check its spelling, or leave the option out.",
        )
    return [
        replace(file, format=separated) if isinstance(file.format, TextFile) else file
        for file in files
    ]
