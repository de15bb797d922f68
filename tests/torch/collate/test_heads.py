"""A collator gives a model's loss the labels in the way that it reads them."""

import pytest

import arrowpack as ap
from tests.helpers import ONLY_OURS, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import Collator, enable_packing, packing_report, split_sequences  # noqa: E402
from tests.torch.families import SEQUENCES, assert_same, tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(*ONLY_OURS)]
FAMILIES = pytest.mark.parametrize(("family", "group"), [("llama", "Causal"), ("bert", "Encoders")])
CLASSES = [[token % 3 for token in ids] for ids in SEQUENCES]


def with_head(head, family, group, **options):
    folder = tiny_model(family, group).name_or_path
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder, **options)


def mean_loss_alone(model, labels):
    total = 0
    for ids, targets in zip(SEQUENCES, labels, strict=True):
        logits = model(torch.tensor([ids])).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    return total / sum(map(len, labels))


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(
    ("head", "family", "group"),
    [
        ("TokenClassification", "llama", "Causal"),
        ("TokenClassification", "bert", "Encoders"),
        ("MaskedLM", "roberta", "Encoders"),
    ],
)
def test_a_model_that_labels_each_token_gets_every_label(head, family, group, is_enabled):
    model = with_head(head, family, group, num_labels=3)
    expected = mean_loss_alone(model, CLASSES)
    collator = Collator.for_model(enable_packing(model) if is_enabled else model)
    batch = collator(ap.pack({"input_ids": SEQUENCES, "labels": CLASSES}, 44, "sequential"))
    assert collator.packed
    assert_same(model(**batch).loss, expected)
    assert not is_enabled or packing_report(model).kernels


class Tagger(torch.nn.Module):
    """Its name says nothing of its loss."""

    def __init__(self):
        super().__init__()
        self.backbone = tiny_model("llama").model
        self.head = torch.nn.Linear(64, 3)

    def forward(self, input_ids, position_ids=None, labels=None, **more):
        hidden = self.backbone(input_ids, position_ids=position_ids, **more).last_hidden_state
        logits = self.head(hidden)
        if labels is None:
            return transformers.modeling_outputs.TokenClassifierOutput(logits=logits)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return transformers.modeling_outputs.TokenClassifierOutput(loss, logits)


def test_a_tagger_of_the_users_own_gets_every_label():
    model = Tagger()
    expected = mean_loss_alone(model, CLASSES)
    collator = Collator.for_model(enable_packing(model))
    batch = collator(ap.pack({"input_ids": SEQUENCES, "labels": CLASSES}, 44, "sequential"))
    assert_same(model(**batch).loss, expected)
    assert packing_report(model).kernels


@FAMILIES
def test_a_token_classifier_never_gets_ids_as_labels(family, group):
    model = with_head("TokenClassification", family, group, num_labels=3)
    assert "labels" not in Collator.for_model(model)(ap.pack({"input_ids": SEQUENCES}, 44))


def test_a_token_classifier_that_cannot_run_yet_gets_every_label():
    model = with_head("TokenClassification", "llama", "Causal", num_labels=3)
    expected = mean_loss_alone(model, CLASSES)
    with model.model.norm.register_forward_pre_hook(lambda *_: 1 / 0):
        collator = Collator.for_model(enable_packing(model))
    batch = collator(ap.pack({"input_ids": SEQUENCES, "labels": CLASSES}, 44, "sequential"))
    assert_same(model(**batch).loss, expected)
    assert packing_report(model).kernels


@FAMILIES
@pytest.mark.parametrize("line", [lambda model: model, enable_packing])
def test_a_sequence_classifier_is_refused_and_its_base_model_is_pooled(family, group, line):
    model = with_head("SequenceClassification", family, group, pad_token_id=3)
    expected = [model.base_model(torch.tensor([ids]))[0][0].mean(0) for ids in SEQUENCES]
    with pytest.raises(ap.ArrowpackError, match=r"Use its base model.*split_sequences"):
        Collator.for_model(line(model))
    collator = Collator.for_model(model.base_model, sequence_ids=True)
    batch = collator(ap.pack({"input_ids": SEQUENCES}, 44, "sequential"))
    hidden = model.base_model(**{name: batch[name] for name in batch if name != "sequence_ids"})[0]
    assert_same([part.mean(0) for part in split_sequences(hidden, batch)], expected)
    assert line is not enable_packing or packing_report(model).kernels


class SmallGPT(torch.nn.Module):
    """With the arguments of nanoGPT's model."""

    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(128, 16)
        self.attention = torch.nn.MultiheadAttention(16, 2, batch_first=True)
        self.head = torch.nn.Linear(16, 128)

    def forward(self, idx, targets=None):
        hidden = self.tokens(idx)
        is_later = torch.ones(idx.shape[1], idx.shape[1], dtype=torch.bool).triu(1)
        return self.head(self.attention(hidden, hidden, hidden, attn_mask=is_later)[0]), None


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, position_ids=None, attention_mask=None):
        return self.inner(input_ids)[0]


def test_a_forward_without_input_ids_is_refused_until_it_is_wrapped():
    model = SmallGPT()
    with pytest.raises(ap.ArrowpackError, match=r"SmallGPT has no argument 'input_ids'.*Wrap it"):
        Collator.for_model(model)
    assert "forward" not in vars(model)
    wrapper = Wrapper(model)
    with pytest.warns(ap.ArrowpackWarning, match="a padded row of its own"):
        collator = Collator.for_model(wrapper, sequence_ids=True)
    batch = collator(ap.pack({"input_ids": SEQUENCES}, 44, "sequential"))
    logits = wrapper(**{name: batch[name] for name in batch if name != "sequence_ids"})
    expected = [model(torch.tensor([ids]))[0][0] for ids in SEQUENCES]
    assert_same(split_sequences(logits, batch), expected)
