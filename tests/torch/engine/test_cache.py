"""Going on from the cache of a packed call gives the unchanged model's results, or is refused."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import arrowpack as ap
from tests.helpers import need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import disable_packing, enable_packing, packing_report  # noqa: E402
from tests.torch.engine.test_images import batch_of  # noqa: E402
from tests.torch.families import VISION, assert_same, gradients, tiny_model, with_lora  # noqa: E402
from tests.torch.padded import REAL, ROWS, counting, distinct, padded, with_labels  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:enable_packing saved nothing"),
]
NEXT = torch.arange(10, 10 + 2 * len(ROWS)).reshape(-1, 2)


def both(family="llama", **options):
    plain = tiny_model(family, **options)
    return enable_packing(copy.deepcopy(plain)), plain


def longer(mask):
    return torch.nn.functional.pad(mask, (0, NEXT.shape[1]), value=1)


def step(model, cache, mask, **options):
    return model(NEXT, attention_mask=longer(mask), cache=cache, **options).logits


def with_positions(model, batch, cache):
    width = batch["input_ids"].shape[1]
    positions = torch.arange(width, width + 2)[None]
    return step(model, cache, batch["attention_mask"], position_ids=positions)


def by_generate(model, batch, cache):
    return model.generate(
        torch.cat([batch["input_ids"], NEXT], dim=1),
        attention_mask=longer(batch["attention_mask"]),
        cache=cache,
        max_new_tokens=2,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
    ).logits


def reordered(model, batch, cache):
    order = torch.arange(len(ROWS)).roll(3)
    cache.reorder_cache(order)
    return step(model, cache, batch["attention_mask"][order])


def cropped(model, batch, cache):
    cache.crop(-1)
    return step(model, cache, batch["attention_mask"][:, :-1])


def after(change):
    return lambda model, batch, cache: step(model, change(cache), batch["attention_mask"])


as_it_is = after(lambda cache: cache)
USES = [
    *(as_it_is, with_positions, by_generate, reordered),
    *(after(copy.deepcopy), after(copy.copy), after(lambda one: pickle.loads(pickle.dumps(one)))),
]


def go_on(model, use=as_it_is, side="left", **options):
    batch = padded(model, side)
    return use(model, batch, model(**batch, **options).cache)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gemma2", "deepseek_v3", "lfm2", "qwen3_5_text", "mamba2"]
)
@torch.no_grad()
def test_each_use_gives_the_same_results(family, side):
    model, plain = both(family)
    can_crop = family in ("llama", "gpt2", "deepseek_v3")
    for use in [*USES, cropped] if can_crop else USES:
        with counting(model) as counts:
            assert_same(go_on(model, use, side), go_on(plain, use, side))
        assert counts[0] == distinct(ROWS) or (family == "gpt2" and counts[0] <= REAL)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "deepseek_v3"])
def test_a_requested_cache_is_filled_at_once_by_the_packed_call(family):
    model, plain = both(family)
    batch = padded(model, "left")
    cache = model(**batch, use_cache=True).cache
    assert type(cache) is transformers.DynamicCache
    assert packing_report(model).computed <= REAL
    del model
    assert_same(as_it_is(plain, batch, cache), go_on(plain))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
@torch.no_grad()
def test_a_batch_with_images(family):
    def logits(model):
        output = model(**batch)
        next_ids = NEXT[: len(mask)]
        positions = mask.sum(1, keepdim=True) + torch.arange(2)
        going_on = model(
            next_ids, attention_mask=longer(mask), position_ids=positions, cache=output.cache
        )
        return output.logits[mask == 1], going_on.logits

    model, plain = both(family, group=VISION)
    batch, tokens = batch_of(plain, side="left")
    del batch["use_cache"]
    mask = batch["attention_mask"]
    model(**batch)
    assert packing_report(model).computed == tokens
    assert_same(logits(model), logits(plain))


def test_a_cache_whose_keys_are_right_needs_no_second_call_and_no_model():
    model, plain = both()
    batch = padded(model, "right")
    weights = list(map(weakref.ref, model.parameters()))
    with torch.no_grad():
        cache = model(**batch).cache
    del model
    gc.collect()
    assert all(weight() is None for weight in weights)
    assert_same(as_it_is(plain, batch, cache), go_on(plain, side="right"))


def test_the_report_counts_the_second_call():
    model = enable_packing(tiny_model("llama"))
    batch = padded(model, "left")
    assert model(**batch).cache.get_seq_length() == batch["input_ids"].shape[1]
    report = packing_report(model)
    assert report.computed == distinct(ROWS) + batch["input_ids"].numel()
    assert "ran again. Pass use_cache=True" in str(report)


def test_what_only_passes_an_output_on_does_not_fill_its_cache():
    utils = need("accelerate.utils")
    model = enable_packing(tiny_model("llama"))
    output = model(**padded(model, "left"))
    output = utils.send_to_device(utils.convert_to_fp32(output), "cpu")
    assert "DynamicCache" in repr(output)
    assert packing_report(model).calls == 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_gradients_pass_through_a_cache_that_is_first_read_without_them(side):
    def read_first(cache):
        with torch.inference_mode():
            cache.get_seq_length()
        return cache

    found, expected = (
        gradients(model, go_on(model, after(read_first), side).square().mean()) for model in both()
    )
    assert_same(found, expected)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_cache_is_filled_in_the_mode_of_its_call(mode, side):
    def facts(model):
        with mode():
            cache = model(**padded(model, side)).cache
        values = cache.layers[1].values
        return values.requires_grad, values.is_inference(), values.dtype, values.shape

    model, plain = both()
    assert facts(model) == facts(plain)


def test_what_happens_between_the_call_and_the_use_does_not_reach_the_cache():
    def keys(model):
        batch = padded(model, "left")
        seen = []
        model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
        cache = model(**batch).cache
        batch["input_ids"].fill_(7)
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1)
        disable_packing(model).train()
        found = cache.layers[-1].keys.transpose(1, 2)[batch["attention_mask"] == 1]
        assert (seen, model.model.layers[0].training) == ([1], True)
        return found

    assert_same(*map(keys, both(attention_dropout=0.5)))


def train_one_step(model):
    model(**with_labels(padded(model))).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()


def train_one_fused_step(model):
    model(**with_labels(padded(model))).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True).step()


def write_through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [train_one_step, train_one_fused_step, write_through_data])
def test_a_changed_model_is_refused_and_the_remedy_works(change, dtype):
    model = enable_packing(tiny_model("llama", dtype=dtype))
    batch = padded(model, "left")
    unchanged = model(**batch).cache
    assert unchanged.get_seq_length()
    deferred = model(**batch).cache
    requested = model(**batch, use_cache=True).cache
    change(model)
    for _ in range(2):
        with pytest.raises(ap.ArrowpackError, match="Pass use_cache=True to that call"):
            as_it_is(model, batch, deferred)
    found, expected = (as_it_is(model, batch, cache) for cache in (requested, unchanged))
    torch.testing.assert_close(found, expected, atol=16 * torch.finfo(dtype).eps + 1e-4, rtol=0.05)


def test_adapters_may_be_switched_only_if_they_are_switched_back():
    plain = with_lora(tiny_model("llama")).eval()
    model = enable_packing(copy.deepcopy(plain))
    batch = padded(model, "left")
    cache = model(**batch).cache
    with model.disable_adapter(), pytest.raises(ap.ArrowpackError, match="adapters have changed"):
        cache.get_seq_length()
    assert_same(as_it_is(model, batch, cache), go_on(plain))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_cache_does_not_keep_the_model_alive(side):
    model = enable_packing(tiny_model("lfm2"))
    weight = weakref.ref(model.model.embed_tokens.weight)
    with torch.no_grad():
        cache = model(**padded(model, side)).cache
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(ap.ArrowpackError, match="the model has been deleted"):
        cache.get_seq_length()


def test_threads_fill_a_cache_once():
    model = enable_packing(tiny_model("llama"))
    with torch.no_grad():
        cache = model(**padded(model, "left")).cache
    with ThreadPoolExecutor(4) as pool:
        assert len({id(layers) for layers in pool.map(lambda _: cache.layers, range(4))}) == 1
    assert packing_report(model).calls == 2


def with_dropout(model):
    model.model.layers[0].self_attn.train()
    return enable_packing(model)


def with_editing_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    return enable_packing(model)


def with_wrapper(model):
    model.model.forward = torch.autocast("cpu", enabled=False)(model.model.forward)
    return enable_packing(model.model)


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(with_dropout, "training mode"), (with_editing_hook, "hook"), (with_wrapper, "forward")],
)
def test_a_call_that_could_not_run_again_keeps_its_own_keys(prepare, reason):
    model = prepare(tiny_model("llama", attention_dropout=0.5))
    assert model(**padded(model, "left")).cache.get_seq_length()
    report = packing_report(model)
    assert (report.calls, report.skipped) == (1, {})
    assert reason in report.notes[0]


def test_data_parallel_gathers_the_caches_of_replicas_that_are_gone():
    model, plain = (one.model for one in both())
    batch = padded(model, "left")
    caches = [model._replicate_for_data_parallel()(**batch).cache for _ in range(2)]
    gc.collect()
    # As `torch.nn.parallel.gather` does it, which needs a GPU.
    layers = (
        [torch.cat(parts) for parts in list(zip(*layer, strict=True))[:2]]
        for layer in zip(*caches, strict=True)
    )
    gathered = type(caches[0])(layers)
    is_real = batch["attention_mask"] == 1
    found = copy.copy(gathered).layers[1].keys[len(ROWS) :]
    expected = plain(**batch).cache.layers[1].keys
    assert_same(*(keys.transpose(1, 2)[is_real] for keys in (found, expected)))
    assert "DataParallel" in packing_report(model).notes[0]


def test_a_cache_of_the_models_own_class_comes_from_the_ordinary_call():
    model, plain = both("minimax")
    assert_same(go_on(model), go_on(plain))
    assert "can't be filled later in this model" in str(packing_report(model))


@torch.no_grad()
def test_a_compiled_model_goes_on_from_its_cache():
    model, plain = both(num_hidden_layers=1)
    model.compile(backend="eager")
    assert_same(go_on(model), go_on(plain))
    assert "ran again" in str(packing_report(model))
    assert_same(go_on(model, side="right"), go_on(plain, side="right"))
