"""Packing an `IterableDataset`, as one more step in its chain of iterables.

That keeps `set_epoch`, `DataLoader` workers, `split_dataset_by_node` and
`state_dict` working. `map` can't do the job, since it cuts batches by rows alone. Each window is
packed by itself: leftover pieces would have to be saved in every checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.arrow_writer import TypedSequence
from datasets.table import table_cast

from arrowpack.core.columns.schema import roles_of
from arrowpack.core.pack import pack_table
from arrowpack.core.windows import windows
from arrowpack.errors import Arg, InvalidValueError, Placeholder, require_version
from arrowpack.hf.internals import Step, last_step, with_step
from arrowpack.hf.map_options import MapOptions
from arrowpack.options import DEFAULT_WINDOW, NO_LIMIT, Options
from arrowpack.report import OnReport

_ROWS_PER_CHECKPOINT = 1000
_TYPE = "packed with seed "
_TYPE_WITHOUT_SEED = "_Packed"
"""In the states of release 0.3 and earlier, which shuffled only if a seed was given."""


def pack_iterable(
    dataset: IterableDataset,
    options: Options,
    given: Options,
    how: MapOptions,
    on_report: OnReport | None,
) -> IterableDataset:
    """`given` has the options without the default seed."""
    why = "a resumed stream repeats or skips rows"
    require_version("Packing an IterableDataset", "datasets", ">=4.8.5,!=5.0.0", why)
    info = dataset.info.copy()
    if dataset.features is not None:
        kept = Features({name: dataset.features[name] for name in how.kept([*dataset.features])})
        info.features = Features.from_arrow_schema(roles_of(kept.arrow_schema, options).packed)
    step = _Packed(last_step(dataset), dataset.features, options, given, how, on_report)
    return with_step(dataset, step, info)


class _Packed(Step):
    def __init__(
        self,
        source: Any,
        features: Features | None,
        options: Options,
        given: Options,
        how: MapOptions,
        on_report: OnReport | None,
    ) -> None:
        super().__init__(source)
        self._input_features = features
        self._options = options
        self._given = given
        self._how = how
        self._on_report = on_report

    def over(self, source: Any) -> _Packed:
        return _Packed(
            source, self._input_features, self._options, self._given, self._how, self._on_report
        )

    def first_state(self) -> dict[str, Any]:
        return {
            "checkpoint": None,  # a state of the source
            "checkpoint_row": 0,  # the row that the source yields next from that state
            "window_row": 0,  # the first row of the current window
            "packs_given": 0,  # how many packs of that window were yielded
            "type": f"{_TYPE}{self._options.seed}",
        }

    def _options_for(self, state: dict[str, Any]) -> Options:
        """Those that give the order in which the state was saved."""
        if state["type"] == _TYPE_WITHOUT_SEED:
            return self._given
        seed = state["type"].removeprefix(_TYPE)
        if seed != str(self._options.seed):
            raise InvalidValueError(
                "The state was saved with another seed, so packs would be lost and repeated. Pass ",
                Arg("seed", Placeholder(seed)),
                ".",
            )
        return self._options

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        state = self.state
        for packs, following in self._packed_windows(state):
            key, given = str(state["window_row"]), state["packs_given"]
            state.update(following)
            if given < len(packs):
                yield key, packs.slice(given)

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state = self.state
        for packs, following in self._packed_windows(state):
            for number in range(state["packs_given"], len(packs)):
                state["packs_given"] = number + 1
                yield f"{state['window_row']}_{number}", packs.slice(number, 1).to_pylist()[0]
            state.update(following)

    def _packed_windows(self, state: dict[str, Any]) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
        """Each window's packs, with the state that holds after all of them are yielded."""
        if state["checkpoint"] is not None:
            self.ex_iterable.load_state_dict(state["checkpoint"])
        options = self._options_for(state)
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
        for window, _ in windows(source, options, NO_LIMIT if rows else DEFAULT_WINDOW, rows):
            packs = pack_table(window, options, self._on_report, first_row)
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
            if rows >= _ROWS_PER_CHECKPOINT:
                yield pa.concat_tables(held, promote_options="permissive")
                held, rows = [], 0
        if rows:
            yield pa.concat_tables(held, promote_options="permissive")

    def _from_python(self) -> Iterator[pa.Table]:
        features, source = self._input_features or {}, iter(self.ex_iterable)
        while examples := [example for _, example in islice(source, _ROWS_PER_CHECKPOINT)]:
            columns = {}
            for name in dict.fromkeys(name for example in examples for name in example):
                values = [example.get(name) for example in examples]
                if name in features:
                    values = features.encode_column(values, name)  # type: ignore[union-attr]
                columns[name] = pa.array(TypedSequence(values, type=features.get(name)))
            yield pa.table(columns)
