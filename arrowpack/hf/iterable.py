"""Packing an `IterableDataset`, as one more link in its chain of iterables.

Being a link is what keeps `set_epoch`, `DataLoader` workers, `split_dataset_by_node` and
`state_dict` working. `map` can't do the job, since it cuts batches by rows alone. Each window is
packed by itself: packs carried from one to the next would have to be saved in every checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.arrow_writer import TypedSequence
from datasets.iterable_dataset import _BaseExamplesIterable
from datasets.table import table_cast

from arrowpack.columns.schema import roles_of
from arrowpack.hf.map_options import MapOptions
from arrowpack.options import ALL, Options
from arrowpack.report import OnReport
from arrowpack.table import pack_table
from arrowpack.windows import DEFAULT_WINDOW, windows

_ROWS_A_CHECKPOINT = 1000


def pack_iterable(
    dataset: IterableDataset, options: Options, how: MapOptions, on_report: OnReport | None
) -> IterableDataset:
    info = dataset.info.copy()
    if dataset.features is not None:
        kept = Features({name: dataset.features[name] for name in how.kept([*dataset.features])})
        info.features = Features.from_arrow_schema(roles_of(kept.arrow_schema, options).packed)
    return IterableDataset(
        _Packed(dataset._ex_iterable, dataset.features, options, how, on_report),
        info=info,
        split=dataset.split,
        formatting=dataset._formatting,
        distributed=dataset._distributed,
        token_per_repo_id=dataset._token_per_repo_id,
    )


class _Packed(_BaseExamplesIterable):  # type: ignore[misc]
    def __init__(
        self,
        source: _BaseExamplesIterable,
        features: Features | None,
        options: Options,
        how: MapOptions,
        on_report: OnReport | None,
    ) -> None:
        super().__init__()
        self.ex_iterable = source  # datasets walks the chain by this name
        self._input_features, self._options, self._how = features, options, how
        self._on_report = on_report

    def _over(self, source: _BaseExamplesIterable) -> _Packed:
        return _Packed(source, self._input_features, self._options, self._how, self._on_report)

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> _Packed:
        return self._over(self.ex_iterable.shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> _Packed:
        return self._over(self.ex_iterable.shard_data_sources(*args, **kwargs))

    def reshard_data_sources(self) -> _Packed:
        return self._over(self.ex_iterable.reshard_data_sources())

    @property
    def num_shards(self) -> int:
        return int(self.ex_iterable.num_shards)

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {
            "checkpoint": None,  # a state of the source
            "checkpoint_row": 0,  # the row that the source gives next from that state
            "window_row": 0,  # the first row of the window that is not yet used up
            "packs_given": 0,  # of that window
            "type": type(self).__name__,
        }
        return self._state_dict

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        state = self._state_dict or self._init_state_dict()
        for packs, following in self._packed_windows(state):
            key, given = str(state["window_row"]), state["packs_given"]
            state.update(following)
            if given < len(packs):
                yield key, packs.slice(given)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state = self._state_dict or self._init_state_dict()
        for packs, following in self._packed_windows(state):
            for number in range(state["packs_given"], len(packs)):
                state["packs_given"] = number + 1
                yield f"{state['window_row']}_{number}", packs.slice(number, 1).to_pylist()[0]
            state.update(following)

    def _packed_windows(self, state: dict[str, Any]) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
        """Each window's packs, with the state that holds once they have all been given out."""
        if state["checkpoint"] is not None:
            self.ex_iterable.load_state_dict(state["checkpoint"])
        first_row = state["window_row"]
        latest: dict[str, Any] = {}

        def tables(row: int, skip_to: int) -> Iterator[pa.Table]:
            checkpoint = self.ex_iterable.state_dict()
            for table in self._tables():
                latest.update(checkpoint=checkpoint, checkpoint_row=row)
                checkpoint = self.ex_iterable.state_dict()
                yield table.slice(min(max(skip_to - row, 0), len(table)))
                row += len(table)

        source, rows = tables(state["checkpoint_row"], first_row), self._how.batch_size
        for window, _ in windows(source, self._options, ALL if rows else DEFAULT_WINDOW, rows):
            packs = pack_table(window, self._options, self._on_report, first_row)
            first_row += len(window)
            yield packs, {**latest, "window_row": first_row, "packs_given": 0}

    def _tables(self) -> Iterator[pa.Table]:
        """The source's rows, in tables large enough that a checkpoint for each costs little."""
        features = self._input_features
        for table in self._from_arrow() if self.ex_iterable.iter_arrow else self._from_python():
            if features is not None:
                table = table_cast(table, features.arrow_schema)
            yield table.select(self._how.kept(table.column_names))

    def _from_arrow(self) -> Iterator[pa.Table]:
        held, rows = [], 0
        for _, table in self.ex_iterable.iter_arrow():
            held.append(table)
            rows += len(table)
            if rows >= _ROWS_A_CHECKPOINT:
                yield pa.concat_tables(held, promote_options="permissive")
                held, rows = [], 0
        if rows:
            yield pa.concat_tables(held, promote_options="permissive")

    def _from_python(self) -> Iterator[pa.Table]:
        features, source = self._input_features or {}, iter(self.ex_iterable)
        while examples := [example for _, example in islice(source, _ROWS_A_CHECKPOINT)]:
            columns = {}
            for name in dict.fromkeys(name for example in examples for name in example):
                values = [example.get(name) for example in examples]
                if name in features:
                    values = features.encode_column(values, name)  # type: ignore[union-attr]
                columns[name] = pa.array(TypedSequence(values, type=features.get(name)))
            yield pa.table(columns)
