"""The collator's batches of tree packs, and the packs that it refuses."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import arrowpack as ap
from arrowpack.errors import ArrowpackError
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, enable_packing, split_sequences  # noqa: E402
from tests.torch.families import SEQ2SEQ, VISION, tiny_model  # noqa: E402
from tests.torch.trees import PACKS, ROWS, assert_right_on_trees, random_rows  # noqa: E402

pytestmark = pytest.mark.slow
PACK = {
    "tree_input_ids": [5, 5, 6, 10, 11, 6, 12, 13, 7, 14],
    "completion_mask": [0, 0, 0, 1, 1, 0, 1, 1, 0, 1],
    "position_ids": [0, 1, 2, 3, 4, 2, 3, 4, 2, 3],
    "seq_lengths": [5, 3, 2],
    "prefix_lengths": [0, 2, 2],
}
LABELS = [-100, -100, -100, 10, 11, -100, 12, 13, -100, 14]


def llama():
    return tiny_model("llama", num_hidden_layers=2)


def without(pack, *names):
    return {name: values for name, values in pack.items() if name not in names}


def padded(pack, width):
    count = width - sum(pack["seq_lengths"])
    numbers = np.repeat(1 + np.arange(len(pack["seq_lengths"])), pack["seq_lengths"])
    pack = pack | {"segment_ids": numbers.tolist()}
    names = "tree_input_ids", "completion_mask", "position_ids", "segment_ids"
    return pack | {name: pack[name] + [0] * count for name in names}


@pytest.fixture(scope="module")
def model():
    return enable_packing(llama())


@pytest.fixture(scope="module")
def collator(model):
    return Collator.for_model(model, sequence_ids=True)


@pytest.mark.parametrize(
    "rows",
    [
        [PACK],
        pa.Table.from_pylist([PACK]),
        [{name: torch.tensor(values) for name, values in PACK.items()}],
        [without(PACK, "position_ids")],
        [without(PACK, "completion_mask") | {"labels": LABELS}],
        [without(PACK, "completion_mask") | {"shift_labels": [*LABELS[1:], -100]}],
    ],
)
def test_a_batch_has_the_stored_tokens_and_their_positions(collator, rows):
    batch = pickle.loads(pickle.dumps(collator))(rows)
    assert {name: np.asarray(value).tolist() for name, value in batch.items()} == {
        "input_ids": [PACK["tree_input_ids"]],
        "labels": [LABELS],
        "position_ids": [PACK["position_ids"]],
        "sequence_ids": [[0, 0, 0, 0, 0, 1, 1, 1, 2, 2]],
        "use_cache": False,
        "is_tree": True,
    }
    stored = [ids.tolist() for ids in split_sequences(batch["input_ids"], batch)]
    assert stored == [[5, 5, 6, 10, 11], [6, 12, 13], [7, 14]]


@pytest.mark.parametrize("prepare", [enable_packing, lambda model: model])
@pytest.mark.parametrize("options", [{}, {"seq_length": 80}])
def test_padded_packs(prepare, options):
    model = prepare(llama())
    collator = Collator.for_model(model, sequence_ids=True, **options)
    packs = [padded(pack, 70) for pack in PACKS]
    assert_right_on_trees(model, llama(), collator=collator, packs=packs)


@pytest.mark.parametrize(
    "options",
    [{}, {"pad": True}, {"position_ids": False}, {"position_start": 2}, {"max_sequences": 4}],
)
def test_the_packs_that_pack_makes(model, collator, options):
    for seed in range(4):
        rows = random_rows(seed, 14)
        shuffled = [rows[at] for at in np.random.default_rng(seed).permutation(len(rows))]
        padding = {"pad_values": {"input_ids": 0}} if "pad" in options else {}
        packs = ap.pack(shuffled, 48, share_prefixes=True, row_index="row", **options, **padding)
        in_order = [shuffled[at] for pack in packs["row"].to_pylist() for at in pack]
        assert_right_on_trees(model, llama(), in_order, collator, packs.to_pylist())


def test_tree_packs_beside_ordinary_rows(model, collator):
    """`datasets` fills the columns that a row lacks with None."""
    nothing = {"tree_input_ids": None, "prefix_lengths": None}
    ordinary = ROWS[0] | {"seq_lengths": [len(ROWS[0]["input_ids"])]} | nothing
    packs = [*(without(pack, "position_ids") | {"input_ids": None} for pack in PACKS), ordinary]
    assert_right_on_trees(model, llama(), [*ROWS, ROWS[0]], collator, packs)


def test_packs_that_share_nothing_are_an_ordinary_batch(collator):
    batch = collator([without(PACK, "position_ids") | {"prefix_lengths": [0, 0, 0]}])
    assert "is_tree" not in batch
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 0, 1]]


def test_a_loader_worker_keeps_the_marks(collator):
    [batch] = torch.utils.data.DataLoader([PACK], collate_fn=collator, num_workers=1)
    assert batch["is_tree"]
    with pytest.raises(ArrowpackError, match="from tree packs"):
        llama()(batch["input_ids"])


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (PACK | {"prefix_lengths": [1, 2, 2]}, "piece 0 .* takes 1 tokens .* there are 0"),
        (PACK | {"prefix_lengths": [0, 6, 2]}, "piece 1 .* takes 6 tokens .* there are 5"),
        (PACK | {"prefix_lengths": [0, 1, 5]}, "piece 2 .* takes 5 tokens .* there are 4"),
        (PACK | {"prefix_lengths": [0, -1, 0]}, "takes -1 tokens"),
        (PACK | {"prefix_lengths": [0, 2]}, "3 'seq_lengths' and 2 'prefix_lengths'"),
        (PACK | {"seq_lengths": [5, 0, 5]}, "2 pieces with tokens"),
        (PACK | {"tree_input_ids": PACK["tree_input_ids"][:8]}, "truncates"),
        (PACK | {"input_ids": PACK["tree_input_ids"]}, "both 'tree_input_ids' and 'input_ids'"),
        (PACK | {"completion_mask": [1] * 10}, "no loss mask excludes"),
        (without(PACK, "completion_mask"), "no loss mask excludes"),
        (without(PACK, "prefix_lengths"), "no 'prefix_lengths'"),
        (without(PACK, "seq_lengths"), "no 'seq_lengths'"),
        (without(PACK, "tree_input_ids"), "remove_unused_columns=False"),
        (without(PACK, "tree_input_ids") | {"input_ids": [5] * 10}, "Keep the name"),
    ],
)
def test_a_spoilt_pack_is_refused(collator, pack, message):
    with pytest.raises(ArrowpackError, match=message):
        collator([pack])


def test_ordinary_packs_may_carry_a_column_of_that_name(collator):
    pack = {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1], "seq_lengths": [2, 2]}
    batch = collator([pack | {"prefix_lengths": [0, 1]}])
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1]]


def test_only_a_packing_collator_for_a_model_takes_trees(model):
    for collator in (Collator(flatten=True), Collator.for_model(model, packed=False)):
        with pytest.raises(ArrowpackError, match=r"Tree packs need a collator from"):
            collator([PACK])


@pytest.mark.filterwarnings("ignore:No packed form is right")
@pytest.mark.parametrize(("family", "group"), [("bert", "Encoders"), ("t5", SEQ2SEQ)])
def test_a_model_that_is_not_causal_is_refused(family, group):
    collator = Collator.for_model(tiny_model(family, group))
    with pytest.raises(ArrowpackError, match="need a causal model"):
        collator([PACK])


def test_images_are_refused():
    model = tiny_model("llava", VISION)
    ids = [model.config.image_token_id, *PACK["tree_input_ids"][1:]]
    with pytest.raises(ArrowpackError, match="can't have images"):
        Collator.for_model(model)([PACK | {"tree_input_ids": ids}])


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (transformers.AutoModelForSequenceClassification, "no output per token"),
        (transformers.AutoModelForMaskedLM, "isn't causal"),
    ],
)
def test_the_batch_of_one_model_is_refused_by_another_kind(collator, head, message):
    is_encoder = head is transformers.AutoModelForMaskedLM
    config = (tiny_model("bert", "Encoders") if is_encoder else llama()).config
    other = enable_packing(head.from_config(config))
    with pytest.raises(ArrowpackError, match=message):
        other(**without(collator([PACK]), "labels", "sequence_ids"))
