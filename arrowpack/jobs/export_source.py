"""The packed outputs that one export reads, and what they must have in common."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from arrowpack.core.columns.schema import recorded_tokens
from arrowpack.errors import Arg, InvalidValueError, MissingExtraError
from arrowpack.exports.base import changes_training
from arrowpack.jobs.pack.tokenise import stored_tokenizer
from arrowpack.jobs.reading.schemas import common_schema
from arrowpack.loading.columns import require_mixable
from arrowpack.options import INT32_MAX
from arrowpack.sources.listing import parse_sources
from arrowpack.storage.outputs import Locations, open_outputs, require_one_dataset
from arrowpack.storage.pack_reader import PackReader
from arrowpack.storage.packed_output import PackedOutput
from arrowpack.storage.target import Target
from arrowpack.util.checks import integer
from arrowpack.util.threads import map_in_order


def exportable(given: Locations, destination: Target) -> list[PackedOutput]:
    """The outputs that have packs. Raises unless they can be exported together."""
    sources = parse_sources(given)
    outputs = [packed for packed in open_outputs(sources) if packed.report.packs]
    if not outputs:
        raise InvalidValueError(f"{sources[0]} has no packs.")
    for folder in [*sources, *(packed.source for packed in outputs)]:
        if destination.is_inside(folder):
            raise InvalidValueError(f"{destination} is inside {folder}. Choose another place.")
    for packed in outputs:
        if packed.settings.options.share_prefixes:
            raise InvalidValueError(
                f"{packed.source} has tree packs, which other trainers can't read: they would "
                "train each answer without its prompt. Pack again into a new folder, without ",
                Arg("share_prefixes"),
                ".",
            )
    require_one_dataset(outputs)
    require_mixable(outputs)
    return outputs


def schema_to_export(outputs: Sequence[PackedOutput], drop: Sequence[str]) -> pa.Schema:
    """The columns of all outputs. Only those in `drop` may be missing, or differ in their type."""
    schemas = list(map_in_order(_schema, outputs))
    if len(schemas) == 1:
        return schemas[0]
    roles = [_roles(schema, drop) for schema in schemas]
    for packed, its_roles in zip(outputs, roles, strict=True):
        if differing := sorted(its_roles ^ roles[0]):
            name, _ = differing[0]
            raise _differing(outputs[0], packed, name, drop)
    kept = [
        (str(packed.source), pa.schema(field for field in schema if field.name not in drop))
        for packed, schema in zip(outputs, schemas, strict=True)
    ]
    dropped = {field.name: field for schema in schemas for field in schema if field.name in drop}
    return pa.schema([*dropped.values(), *common_schema(kept)], schemas[0].metadata)


def _schema(packed: PackedOutput) -> pa.Schema:
    return PackReader(packed.part_files(), [packed]).schema


def _roles(schema: pa.Schema, drop: Sequence[str]) -> set[tuple[str, bool]]:
    """Each column that is kept, and whether it was a token column of the input."""
    tokens = recorded_tokens(schema) or []
    return {(name, name in tokens) for name in schema.names if name not in drop}


def _differing(
    first: PackedOutput, second: PackedOutput, column: str, drop: Sequence[str]
) -> InvalidValueError:
    problem = (
        f"{first.source} and {second.source} differ in the column {column!r}. Export them one by "
        "one"
    )
    if changes_training(column):
        return InvalidValueError(f"{problem}.")
    return InvalidValueError(f"{problem}, or pass ", Arg("drop", [*drop, column]), ".")


def common_eod(given: int | None, outputs: Sequence[PackedOutput]) -> int:
    """The id that ends a document: `given`, or else the EOS of all jobs."""
    # The tokenizers are the same, so only one job for each EOS needs to load its tokenizer.
    by_eos = {}
    for packed in outputs:
        tokenizer = packed.settings.tokenizer
        by_eos[tokenizer is None, tokenizer and tokenizer.get("eos_token")] = packed
    found = {_eod(given, packed): packed for packed in by_eos.values()}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise InvalidValueError(
            f"{first.source} and {second.source} end their documents with different tokens, but "
            "Megatron has one such token. Export them one by one."
        )
    return next(iter(found))


def _eod(given: int | None, packed: PackedOutput) -> int:
    problem = "Megatron needs the id of the token that ends a document"
    if given is None and packed.settings.tokenizer is not None:
        try:
            tokenizer = stored_tokenizer(packed.settings)
        except (InvalidValueError, MissingExtraError) as error:
            # That error advises the option `tokenizer`, which an export doesn't have.
            raise InvalidValueError(
                f"{problem}, and the job's tokenizer can't be loaded or has changed. Pass ",
                *(Arg("eod", ...), "."),
            ) from error
        token = packed.settings.tokenizer.get("eos_token")
        given = tokenizer.id_of(token) if token else tokenizer.auto.eos_token_id
    if given is None:
        raise InvalidValueError(f"{problem}. Pass ", Arg("eod", ...), ".")
    return integer("eod", given, 0, INT32_MAX)
