"""The installed libraries still have the names by which arrowpack recognises their objects.

Most models and trainers lack such a name, so its absence can't be an error. If a library renames
one, a test here fails instead.
"""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

from tests.exports.readers import READERS
from tests.helpers import ROOT, need

torch, transformers = need("torch"), need("transformers")
from arrowpack.torch import internals  # noqa: E402
from tests.torch.families import quantised_model, tiny_model  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture
def mesh():
    """Of two ranks, with torch's process group that sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def marks_of(model):
    questions = "is_sharded", "has_sharded_parts", "is_quantised", "has_mixed_precision"
    return {name for name in questions if getattr(internals, name)(model)}


def test_a_plain_model_has_no_mark():
    assert marks_of(tiny_model("llama")) == set()


def test_the_leaves_of_a_loss_are_found():
    weight = torch.ones(2, requires_grad=True)
    [leaf] = internals.leaves_of((weight * torch.ones(2) + weight).sum())
    assert leaf is weight


def test_fsdp2_is_recognised_from_outside_and_from_inside(mesh):
    from torch.distributed.fsdp import fully_shard

    model = tiny_model("llama")
    layer = fully_shard(model.model.layers[0], mesh=mesh)
    assert marks_of(model) == {"is_sharded", "has_sharded_parts"}
    assert marks_of(layer.mlp.act_fn) == {"is_sharded"}  # it has no weights


def test_tensor_parallelism_is_recognised(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = tiny_model("llama")
    parallelize_module(model.lm_head, mesh, ColwiseParallel())
    assert marks_of(model) == {"is_sharded"}


def test_four_bits_are_recognised_in_any_storage():
    bitsandbytes = need("bitsandbytes")
    assert marks_of(quantised_model("llama")) == {"is_quantised"}
    layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", quant_storage=torch.float32)
    layer.to("cpu")
    assert layer.weight.dtype == torch.float32
    assert marks_of(layer) == {"is_quantised"}


def test_an_offloaded_model_has_weights_but_an_empty_one_has_none():
    offloaded = need("accelerate").cpu_offload(tiny_model("llama"), torch.device("cpu"))
    assert {weight.device.type for weight in offloaded.parameters()} == {"meta"}
    assert internals.has_weights(offloaded) is True
    assert internals.has_weights(tiny_model("llama").to("meta")) is False
    assert internals.is_accelerate_forward(offloaded.lm_head.forward) is True
    assert vars(offloaded.lm_head)[internals.UNHOOKED_FORWARD].__self__ is offloaded.lm_head


def test_wrappers_are_taken_off():
    model = tiny_model("llama")
    compiled = torch.compile(torch.nn.DataParallel(model), backend="eager")
    assert internals.unwrapped(compiled) is model


def test_a_replaced_loss_is_no_stock_head():
    model = tiny_model("llama")
    assert internals.has_stock_head(model, model.forward) is True
    model.loss_function = torch.nn.functional.mse_loss
    assert internals.has_stock_head(model, model.forward) is False


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_the_attention_back_end_is_read(backend):
    assert internals.backend_of(tiny_model("llama", attention=backend)) == backend


DEFINITIONS = [
    ("peft/tuners/tuners_utils.py", "self.[_active_adapter] = "),
    ("peft/tuners/tuners_utils.py", "self.[_disable_adapters] = "),
    ("torch/distributed/fsdp/_fully_shard/_fully_shard.py", "def [_get_fsdp_state]("),
    ("torch/_dynamo/eval_frame.py", "self.[_orig_mod] = "),
    # The file that defines a name, and the definition, with the name in brackets.
    ("torch/distributed/fsdp/fully_sharded_data_parallel.py", "class [FullyShardedDataParallel]("),
    ("torch/compiler/__init__.py", "def [set_stance]("),
    ("torch/utils/data/dataloader.py", "self.[_send_idx] ="),
    ("accelerate/accelerator.py", "model.[_original_forward] ="),
    ("accelerate/data_loader.py", "self.[end_of_dataloader] ="),
    ("accelerate/parallelism_config.py", "    [cp_size]:"),
    ("accelerate/parallelism_config.py", "    [sp_size]:"),
    ("accelerate/state.py", "self.[parallelism_config] ="),
    ("accelerate/utils/launch.py", 'current_env["[ACCELERATE_USE_FSDP]"] ='),
    ("accelerate/utils/launch.py", 'current_env["[FSDP_CPU_RAM_EFFICIENT_LOADING]"] ='),
    ("deepspeed/runtime/zero/partition_parameters.py", "param.[ds_id] ="),
    ("kernels/_internals/layer/layer.py", 'module.__dict__["[_kernel_repo]"] ='),
    ("peft/tuners/lora/awq.py", "target_base_layer.[qweight]"),
    ("peft/tuners/lora/gptq.py", "target_base_layer.[qweight]"),
    ("peft/tuners/lora/config.py", "    [alora_invocation_tokens]:"),
    ("transformers/modeling_utils.py", "    [_supports_sdpa]:"),
    ("transformers/models/albert/modeling_albert.py", "self.[pooler_activation] ="),
    ("transformers/models/gemma4/modeling_gemma4.py", "self.[store_full_length_kv] ="),
    ("transformers/models/mixtral/configuration_mixtral.py", "    [output_router_logits]:"),
    ("transformers/models/qwen2_vl/modeling_qwen2_vl.py", "def [compute_3d_position_ids]("),
    ("transformers/training_args.py", "    [train_sampling_strategy]:"),
    ("transformers/trainer.py", "self.[compute_loss_func] ="),
    ("transformers/trainer.py", "self.[current_gradient_accumulation_steps] ="),
    ("trl/trainer/dpo_trainer.py", "def [_compute_loss]("),
    ("trl/trainer/dpo_trainer.py", "self.[precompute_ref_logps] ="),
    ("trl/trainer/kto_trainer.py", "self.[precompute_ref_logps] ="),
    ("trl/trainer/grpo_config.py", "    [steps_per_generation]:"),
    ("trl/trainer/grpo_trainer.py", "def [_get_per_token_logps_and_entropies]("),
    ("trl/trainer/grpo_trainer.py", '"[old_per_token_logps]"] ='),
    ("trl/trainer/grpo_trainer.py", '"[prompt_mask]":'),
    ("trl/trainer/rloo_trainer.py", '"[old_logps]":'),
    ("trl/trainer/sft_config.py", "    [packing]:"),
]
"""For objects that are slow to make, or that need a GPU."""


def folder_of(library):
    """The folder that holds the library, which isn't imported for this."""
    if spec := importlib.util.find_spec(library):
        return Path(spec.origin).parents[1]
    if not (READERS / library).exists():
        pytest.skip(f"{library} is not installed")
    return READERS / library


@pytest.mark.parametrize(("file", "definition"), DEFINITIONS)
def test_a_library_still_defines_a_name_that_arrowpack_looks_for(file, definition):
    before, name, after = re.fullmatch(r"(.*)\[(\w+)\](.*)", definition).groups()
    source = (folder_of(file.partition("/")[0]) / file).read_text(encoding="utf-8")
    assert source.count(before + name + after) >= 1
    ours = (path.read_text(encoding="utf-8") for path in (ROOT / "arrowpack").rglob("*.py"))
    assert any(f'"{name}"' in text for text in ours), "arrowpack no longer looks for this name"


def test_a_torch_before_the_floor_is_named(monkeypatch):
    monkeypatch.setattr(torch, "Tag", object())
    monkeypatch.setattr(torch, "__version__", "2.7.1")
    with pytest.raises(ImportError, match=r"needs torch>=2\.8, but this is 2\.7\.1"):
        runpy.run_path(ROOT / "arrowpack" / "torch" / "__init__.py")
