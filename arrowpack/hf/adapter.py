"""`pack_dataset`: one call for the four kinds of dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

from arrowpack.errors import InvalidTypeError
from arrowpack.hf.map_options import MapOptions
from arrowpack.options import PACKING_OPTIONS, Keywords, Options, Strategy
from arrowpack.report import OnReport
from arrowpack.util.declare import with_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_D = TypeVar("_D")


@with_options(PACKING_OPTIONS)
def pack_dataset(
    dataset: _D,
    seq_length: SupportsIndex,
    strategy: Strategy = "bfd",
    map_kwargs: Mapping[str, Any] | None = None,
    *,
    on_report: OnReport | None = None,
    **options: Unpack[Keywords],
) -> _D:
    """Pack a Hugging Face dataset.

    A `Dataset` is planned as a whole, which gives fewer packs than `map` does batch by batch. If
    the dataset is backed by files, the packs are written to the cache in bounded batches.

    An `IterableDataset` is a stream. It is packed as it is read, a window at a time. The packs of
    each window are shuffled, unless `seed=None`.

    >>> from datasets import Dataset
    >>> dataset = Dataset.from_dict({"input_ids": [[1, 2], [3, 4, 5], [6]]})
    >>> pack_dataset(dataset, seq_length=4)[0]
    {'input_ids': [3, 4, 5, 6], 'seq_lengths': [3, 1], 'position_ids': [0, 1, 2, 0]}

    Args:
        dataset: A `Dataset`, `DatasetDict`, `IterableDataset` or `IterableDatasetDict`.
        map_kwargs: Arguments of `Dataset.map`. With `batch_size`, each batch is planned alone.
        on_report: A function to call with the `Report` of each split, or of each window of an
            `IterableDataset`.

    Returns:
        The same kind of dataset, in the same format.
    """
    import datasets

    from arrowpack.hf.dataset import pack_map_style
    from arrowpack.hf.iterable import pack_iterable

    parsed = Options.parse(seq_length, strategy, options)

    def pack_split(split: Any, name: str | None) -> Any:
        how = MapOptions.parse(map_kwargs or {}, name)
        if isinstance(split, datasets.Dataset):
            packed = pack_map_style(split, parsed, how, on_report)
        elif isinstance(split, datasets.IterableDataset):
            shuffling = Options.for_reading_in_order(seq_length, strategy, options)
            packed = pack_iterable(split, shuffling, parsed, how, on_report)
        else:
            raise InvalidTypeError(
                "pack_dataset takes a Dataset, an IterableDataset or a dict of them from the "
                f"datasets library, not {type(split).__name__}. For tables, use arrowpack.pack."
            )
        return packed if how.features is None else packed.cast(how.features)

    if isinstance(dataset, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = {name: pack_split(split, name) for name, split in dataset.items()}
        return cast(_D, type(dataset)(splits))
    return cast(_D, pack_split(dataset, None))
