"""The private names and family quirks of other libraries. Check this module on each new release.

Seen in torch 2.13, transformers 5.27, accelerate 1.16, PEFT 0.22, TRL 1.21 and DeepSpeed 0.20.
Libraries other than torch are looked at only if the program has imported them.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from arrowpack.errors import UnknownLibraryError
from arrowpack.loading.internals import caller

Function = TypeVar("Function", bound=Callable[..., Any])
CACHES = ("cache", "past_key_values")
"""The argument's name now, and in earlier releases."""
REPLICATE = "_replicate_for_data_parallel"
UNHOOKED_FORWARD = "_old_forward"
"""accelerate's hooks call this, and put it back as `forward` when they are removed."""
_POOLING_HEAD = re.compile("For(SequenceClassification|MultipleChoice|NextSentence|PreTraining)")
_NOISE = re.compile("drop|jitter|noise")
_OWN_HOOKS = ("torch.", "transformers.", "accelerate.", "deepspeed.", "trl.", "arrowpack.")
_LIBRARIES = (*_OWN_HOOKS, "kernels.", "peft.", "bitsandbytes.", "torchao.", "liger_kernel.")
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
"""The attributes in which a module keeps its hooks."""
DispatchMode: Any = TorchDispatchMode


# Models


def pretrained_in(model: torch.nn.Module) -> Any:
    """The outermost transformers model, if there is one."""
    return next(filter(_is_pretrained, model.modules()), None)


def outermost_models(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if _is_pretrained(module):
        yield module
        return
    for child in module.children():
        yield from outermost_models(child)


def backbone_of(model: torch.nn.Module) -> Any:
    """The module from `input_ids` to hidden states, if any. `base_model` may include the head."""
    candidates: Any = filter(_is_pretrained, model.modules())
    for module in candidates:
        if (
            module.base_model is module
            and "input_ids" in inspect.signature(type(module).forward).parameters
            and module.get_output_embeddings() is None
            and [*dict(module.named_children())] != ["decoder"]  # OPT's head skips such a wrapper
        ):
            return module
    return None


def _is_pretrained(module: torch.nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Without the wrappers of DDP, DeepSpeed and `torch.compile`, whose calls have effects."""
    children = dict(model.named_children())
    inner = children.get("module", children.get("_orig_mod"))
    is_wrapper = type(model).__module__.startswith(("torch.", "deepspeed."))
    return unwrapped(inner) if is_wrapper and inner is not None else model


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether a call needs other ranks, or only the first rank has loaded the weights."""
    classes = {base.__name__ for module in model.modules() for base in type(module).__mro__}
    marks = "device_mesh", "ds_id"
    switches = "ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"
    return (
        bool(classes & {"FSDPModule", "FullyShardedDataParallel"})
        or any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
        or any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)
        or all(os.environ.get(name, "").lower() in ("1", "true") for name in switches)
    )


def has_sharded_parts(module: torch.nn.Module) -> bool:
    """Whether each call of the module's `forward` gathers weights from other ranks."""
    parts = (part for child in module.children() for part in child.modules())
    has_units = any(type(part).__name__.startswith(("FSDP", "FullySharded")) for part in parts)
    return has_units or any(hasattr(weight, "ds_id") for weight in module.parameters())


def is_layer(module: torch.nn.Module) -> bool:
    """False for a container, and for a part of the model that holds all its layers."""
    is_container = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
    return not is_container and not _is_pretrained(module)


def has_weights(model: torch.nn.Module) -> bool:
    is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    return is_offloaded or not any(weight.is_meta for weight in model.parameters())


def text_config(model: Any) -> Any:
    """Of a model, or of a config."""
    config = getattr(model, "config", model)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def hidden_size(backbone: Any) -> int:
    return int(getattr(text_config(backbone), "hidden_size", 1024))


def has_stock_head(model: torch.nn.Module, forward: Any) -> bool:
    """False if a trainer has replaced its `forward` or its loss."""
    return (
        getattr(forward, "func", getattr(forward, "__func__", None)) is type(model).forward
        and origin(type(model).forward).startswith("transformers")
        and "_loss_function" not in vars(model)
    )


def is_plumbing(module: torch.nn.Module) -> bool:
    """Whether it only wraps a layer, to shard, checkpoint or compile it."""
    home = _home(type(module).forward)
    return (
        home.startswith(("torch.distributed.", "torch._dynamo.")) or "_orig_mod" in module._modules
    )


def is_library_forward(module: torch.nn.Module, forward: Any) -> bool:
    """Whether that `forward` of the module is from a library that keeps a layer's meaning."""
    is_hub_kernel = "_kernel_repo" in vars(module)
    is_quantised_layer = not module._modules and _has_quantised_weight(module)
    return _home(forward).startswith(_LIBRARIES) or is_hub_kernel or is_quantised_layer


def is_quantised(model: torch.nn.Module) -> bool:
    return any(map(_has_quantised_weight, model.modules()))


def _has_quantised_weight(module: torch.nn.Module) -> bool:
    return "qweight" in module._buffers or any(  # GPTQ and AWQ
        not weight.is_floating_point()
        or weight.element_size() == 1
        or hasattr(weight, "quant_state")  # bitsandbytes can store 4 bits in any type
        or type(weight).__module__.startswith("torchao.")
        for weight in module.parameters(recurse=False)
    )


def has_mixed_precision(model: torch.nn.Module) -> bool:
    """Whether accelerate has wrapped its `forward` in autocast."""
    return hasattr(model, "_original_forward")


def adds_router_loss(model: Any, given: Mapping[str, Any]) -> bool:
    """That loss reads the `attention_mask`."""
    wanted = given.get("output_router_logits")
    return bool(
        getattr(text_config(model), "output_router_logits", 0) if wanted is None else wanted
    )


def has_pooling_head(model: torch.nn.Module) -> bool:
    """Such a head reads one cell of a row, and chooses it without the mask."""
    return any(_POOLING_HEAD.search(base.__name__) for base in type(model).__mro__)


def classifies_tokens(model: torch.nn.Module) -> bool:
    return any("ForTokenClassification" in base.__name__ for base in type(model).__mro__)


def gives_only_scores(model: Any, given: Mapping[str, Any]) -> bool:
    """Whether it is transformers' own sequence classifier, and gives no value per token."""
    if not type(model).__name__.endswith("ForSequenceClassification"):
        return False
    head = [model, *(child for child in model.children() if child is not model.base_model)]
    homes = ("torch.", "transformers.", "peft.")
    names = "output_hidden_states", "output_router_logits"
    has_more = any(given.get(name) or getattr(model.config, name, False) for name in names)
    return not has_more and all(type(module).__module__.startswith(homes) for module in head)


def pooler_output(backbone: Any, hidden: torch.Tensor) -> Any:
    if hasattr(backbone, "pooler_activation"):  # ALBERT
        return backbone.pooler_activation(backbone.pooler(hidden[:, 0]))
    return backbone.pooler(hidden)


def rotary_limits(model: torch.nn.Module) -> tuple[int, bool]:
    """Up to which width rotary positions are relative, and whether a wider row rescales them."""
    if not any("Rotary" in type(module).__name__ for module in model.modules()):
        return 0, False
    settings = str(text_config(model).to_dict())  # they may be nested by the type of layer
    limits = map(int, re.findall(r"max_position_embeddings': (\d+)", settings))
    return min(limits, default=0), bool(re.search("'(dynamic|longrope)'", settings))


def multi_axis_positions(backbone: Any, given: Mapping[str, Any]) -> Tensor | None:
    """Those that a model such as Qwen-VL makes for a batch with images."""
    if not hasattr(backbone, "compute_3d_position_ids"):
        return None
    names = inspect.signature(backbone.compute_3d_position_ids).parameters
    return cast(
        Tensor, backbone.compute_3d_position_ids(**{name: given.get(name) for name in names})
    )


def noise_settings(model: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Each rate of dropout or other noise that is above 0: the dict that has it, and its key."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd) and module.p:
            yield vars(module), "p"
    for settings in map(vars, [*model.modules(), text_config(model)]):
        for name, value in settings.items():
            if type(value) is float and value > 0 and _NOISE.search(name):
                yield settings, name


NEFTUNE_ALPHA = "neftune_noise_alpha"


def embedding_with_neftune(model: Any) -> Any:
    """The input embedding, if a trainer has switched NEFTune on for it."""
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding if getattr(embedding, NEFTUNE_ALPHA, None) is not None else None


def neftune_hooks(embedding: torch.nn.Module) -> dict[int, Any]:
    """The hooks that read the size of the noise, by their keys."""
    codes = {key: getattr(hook, "__code__", None) for key, hook in embedding._forward_hooks.items()}
    keys = [key for key, code in codes.items() if code and NEFTUNE_ALPHA in code.co_names]
    return {key: embedding._forward_hooks[key] for key in keys}


# Attention


def uses_attention_interface(module: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return bool(code and hasattr(module, "config") and "ALL_ATTENTION_FUNCTIONS" in code.co_names)


def has_attention(module: torch.nn.Module) -> bool:
    """Through `AttentionInterface`, or in a way of its own."""
    names = (type(part).__name__ for part in module.modules())
    is_named = any(re.search("(?<!Linear)(?<!Delta)Attention", name) for name in names)
    return is_named or any(map(uses_attention_interface, module.modules()))


def home_of(module: torch.nn.Module) -> str:
    """The name of the Python module that has its `forward`."""
    return str(inspect.unwrap(type(module).forward).__globals__["__name__"])


def eager_attention_in(home: str) -> Any:
    return sys.modules[home].eager_attention_forward


def attention_stand_in(backend: str, causal: bool, query: Tensor, key: Tensor, sinks: Any) -> Any:
    """All that attention functions read from their module. Their dropout is an argument."""
    return SimpleNamespace(
        config=SimpleNamespace(**{BACKEND: backend}),
        is_causal=causal,
        training=True,
        num_key_value_groups=query.shape[1] // key.shape[1],
        head_dim=query.shape[2],
        sinks=sinks,
    )


@cache
def _is_ampere(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


def has_flash_kernel(query: Tensor) -> bool:
    """Whether torch's own flash kernel takes these queries, in training too."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    width = query.shape[-1]
    return is_half and width % 8 == 0 and width <= 256 and _is_ampere(query.device)


def has_flash_backward(query: Tensor, dropout: float) -> bool:
    """Cards with little shared memory lack that kernel's backward pass for the widest heads."""
    width = query.shape[-1]
    is_too_wide = width > 192 and (width <= 224 or dropout > 0)
    return not (query.requires_grad and is_too_wide and _has_little_shared_memory(query.device))


def _has_little_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return (8, 6) <= capability <= (8, 9) or capability[0] == 12


def variable_length_attention(*args: Any, **kwargs: Any) -> Tensor:
    """The operator below `varlen_attn`. It takes dropout too, and is the same since torch 2.6."""
    return cast(Tensor, torch.ops.aten._flash_attention_forward(*args, **kwargs)[0])


def sdpa_takes_groups(query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Otherwise grouped keys make it use its math kernel, whose memory is quadratic."""
    is_flash = query.is_cpu or (mask is None and has_flash_kernel(query))
    return is_flash and query.shape[-1] == value.shape[-1]


def has_flex_backward(device: torch.device) -> bool:
    return device.type == "cuda"


def attention_function(backend: str) -> Any:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling and modeling.ALL_ATTENTION_FUNCTIONS.get(backend)


BACKEND = "_attn_implementation"


def backend_name(config: Any) -> str:
    return getattr(config, BACKEND, None) or "eager"


def backend_of(model: Any) -> str:
    """The name of the attention back end, and its origin if that isn't transformers."""
    name = str(backend_name(text_config(model)))
    function = attention_function(name)
    home = origin(function) if function else "transformers."
    return name if home.startswith(("transformers.", "arrowpack.")) else f"{name} from {home}"


def is_foreign(backend: str) -> bool:
    return " from " in backend


def is_flash(backend: str) -> bool:
    return "flash" in backend and not is_foreign(backend)


def plain_backend(model: Any) -> str:
    return "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"


# Hooks and tracing


def forward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before the module, and after it. A later hook has a higher key."""
    return module._forward_pre_hooks, module._forward_hooks


def backward_hooks(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._backward_pre_hooks, module._backward_hooks


def hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return *forward_hooks(module), *backward_hooks(module)


def global_hooks() -> tuple[dict[int, Any], dict[int, Any]]:
    """Those that run before every module, and after it."""
    home = torch.nn.modules.module
    return home._global_forward_pre_hooks, home._global_forward_hooks


def has_hook(module: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(hook, kind) for hooks in forward_hooks(module) for hook in hooks.values())


def remove_hooks(module: torch.nn.Module, kind: type) -> None:
    """The forward hooks of that class, which were registered `with_kwargs`."""
    flags = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    for hooks, with_kwargs in zip(forward_hooks(module), flags, strict=True):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key], with_kwargs[key]


def is_library_hook(hook: Any) -> bool:
    """These treat each token alone."""
    return origin(hook).startswith(_OWN_HOOKS)


def is_peft_hook(hook: Any) -> bool:
    """These give a layer `adapter_names` or aLoRA's offsets, for the caller's rows."""
    return origin(hook).startswith("peft.")


def remove_peft_hooks(module: torch.nn.Module) -> None:
    """A proof may run inside the call whose rows they describe."""
    hooks = module._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if is_peft_hook(hook)]:
        del hooks[key]


def origin(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__module__", ""))


def _home(function: Any) -> str:
    """The Python module that has its code. Unlike `__module__`, `functools.wraps` leaves that."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def is_accelerate_forward(forward: Any) -> bool:
    """Whether it runs accelerate's hook around `UNHOOKED_FORWARD`."""
    return _home(forward).startswith("accelerate.hooks")


def is_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def is_in_function_transform() -> bool:
    """Whether `vmap`, `grad` or another function of `torch.func` led to this call."""
    return bool(torch._C._are_functorch_transforms_active())


def leaves_and_versions(values: Any) -> list[tuple[Any, Any]]:
    """Each value in nested containers, with what changes when it is edited in place."""
    return [(leaf, _version(leaf)) for leaf in tree_leaves(values)]


def _version(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    return value.double().nansum().item() if value.is_inference() else value._version


def uncompiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, which would take a second to import the compiler."""
    return cast(Function, _disable_dynamo(function))


def is_recording_graph() -> bool:
    """A traced or exported graph would keep the layout of its one example."""
    is_exporting = getattr(torch.compiler, "is_exporting", bool)
    return bool(torch.jit.is_tracing() or is_exporting())  # type: ignore[attr-defined, no-untyped-call]


@contextmanager
def autograd_in_operator() -> Iterator[None]:
    """The body of a custom operator runs below autograd."""
    keys = torch._C.DispatchKey
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.enable_grad())
        yield


def random_state_size(device: torch.device) -> int:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        return len(torch.Generator(device).get_state())


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


# Callers


def is_generating() -> bool:
    """`generate` passes no argument that marks its first call, and has no hook."""
    return caller("transformers.generation.utils", "GenerationMixin", ["generate"]) is not None


def is_trainer(value: Any) -> bool:
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(value, module.Trainer)


def running_trainer() -> Any:
    """The `Trainer` that led to this call. A forked loader worker has its parent's calls too.

    A trainer has no hook by which it tells its model or its collator of itself.
    """
    return caller("transformers.trainer", "Trainer", ["train", "evaluate", "predict"])


def columns_kept_by(trainer: Any) -> list[str] | None:
    """None if it keeps all. The trainer never chooses them again, so it must have started."""
    if not trainer.args.remove_unused_columns:
        return None
    if hasattr(trainer, "_set_signature_columns_if_needed"):
        trainer._set_signature_columns_if_needed()
    columns: list[str] | None = getattr(trainer, "_signature_columns", None)
    if columns is None:
        raise UnknownLibraryError.lacking("transformers.Trainer._signature_columns")
    return columns


def has_own_loss(trainer: Any) -> bool:
    """False for the losses of transformers and TRL, which read no other mask than the labels."""
    names = "compute_loss", "training_step"
    methods = [getattr(owner, name) for owner in (trainer, type(trainer)) for name in names]

    def is_not_ours(method: Any) -> bool:
        return not origin(method).startswith("arrowpack.")

    found = (inspect.unwrap(method, stop=is_not_ours) for method in methods)
    return not all(origin(method).startswith(("transformers.", "trl.")) for method in found)


def packs_its_data(trainer: Any) -> bool:
    """As TRL's `SFTTrainer` can. In its constructor, a trainer may have no arguments yet."""
    return bool(getattr(getattr(trainer, "args", None), "packing", False))


def predicts_next_token(model: torch.nn.Module) -> bool:
    inner = pretrained_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def row_adapter() -> str | None:
    """The config of the PEFT model that led to this call, if it takes a row for one sequence.

    Prompt learning leaves no mark on the model that it wraps, and removes the batch's positions.
    """
    wrapper = caller("peft", "PeftModel", ["forward"])
    config = wrapper and wrapper.active_peft_config
    if config and (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)):
        return type(config).__name__
    return None


def dispatched_to() -> int:
    """The processes among which accelerate will slice the batch that is being made, if any.

    accelerate's `active_dataloader` can't tell: it is also set while a loop's body runs.
    """
    loader = caller("accelerate.data_loader", "DataLoaderDispatcher", ["__iter__"])
    return 0 if loader is None else int(loader.state.num_processes)


def sequence_parallelism() -> str | None:
    """The name of the setting with which accelerate cuts each row into one part per rank."""
    config = _parallelism()
    return next((name for name in ("cp_size", "sp_size") if getattr(config, name, 1) > 1), None)


def ulysses_uses_flash() -> bool:
    return "flash" in str(_parallelism().sp_handler.sp_attn_implementation)


def _parallelism() -> Any:
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    return getattr(state.AcceleratorState(), "parallelism_config", None)


def is_stream_split_twice() -> bool:
    """Whether accelerate's running loader divides a stream that holds one rank's share already."""
    state = sys.modules.get("accelerate.state")
    datasets = sys.modules.get("datasets")
    if state is None or datasets is None or not state.is_initialized():
        return False
    dataset = getattr(state.GradientState().active_dataloader, "dataset", None)
    dataset = getattr(dataset, "dataset", dataset)  # accelerate may wrap it
    if not isinstance(dataset, datasets.IterableDataset):
        return False
    if not hasattr(dataset, "_distributed"):
        raise UnknownLibraryError.lacking("datasets.IterableDataset._distributed")
    is_split = dataset._distributed is not None and dataset._distributed.world_size > 1
    return is_split and state.PartialState().num_processes > 1


def is_sharded_again(sampler: object) -> bool:
    """Whether the loader from `accelerator.prepare` divides this sampler's batches among ranks."""
    state = sys.modules.get("accelerate.state")
    loader: Any = state and state.GradientState().active_dataloader
    outer = getattr(loader, "batch_sampler", None)
    if outer is sampler:
        dispatcher = sys.modules["accelerate.data_loader"].DataLoaderDispatcher
        return issubclass(type(loader), dispatcher) and loader.state.num_processes > 1
    return (
        getattr(outer, "batch_sampler", None) is sampler and getattr(outer, "num_processes", 1) > 1
    )


# TRL's GRPO and RLOO trainers

PREPARE_INPUTS = "_prepare_inputs"
MICRO_BATCHES = "_buffered_inputs"
METRICS = "_metrics"
LOG_PROBABILITIES = "_get_per_token_logps_and_entropies"
"""It gives those, the entropies, and the router's loss."""
LOSS_METHODS = "compute_loss", "_compute_loss"


def padding_masks_in(batch: Mapping[Any, Any]) -> list[Tensor]:
    """The masks of a trainer's batch that mark padding. Rollouts have theirs in two parts."""
    is_rollouts = "prompt_mask" in batch
    endings = ("prompt_mask", "completion_mask") if is_rollouts else ("attention_mask",)
    masks = (value for name, value in batch.items() if str(name).endswith(endings))
    return [mask for mask in masks if isinstance(mask, Tensor) and mask.ndim in (2, 3)]


def has_precomputed_reference(trainer: Any) -> bool:
    """DPO and KTO then ran the reference model when the trainer was made."""
    return bool(getattr(trainer, "precompute_ref_logps", False))


def sampled_log_probabilities(batch: Mapping[str, Any]) -> Tensor:
    """For each token of the completions, values near which the loss clips nothing."""
    mask = batch["completion_mask"]
    if batch.get("old_logps") is not None:  # RLOO's are sums
        return cast(Tensor, batch["old_logps"][:, None] / mask.sum(1, keepdim=True).clamp(min=1))
    old = batch.get("old_per_token_logps")
    return cast(Tensor, -mask.float() if old is None else old)
