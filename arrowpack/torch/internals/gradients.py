"""What else happens in a backward pass: hooks on weights, and the work of DDP and FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors to whose `grad` a backward pass adds. A reentrant checkpoint hides its own."""
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable


@contextmanager
def without_gradient_hooks(weight: Tensor) -> Iterator[None]:
    """LOMO and layer-wise optimisers change the weight in such a hook."""
    with ExitStack() as stack:
        for hooks in filter(None, (weight._backward_hooks, weight._post_accumulate_grad_hooks)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


@contextmanager
def outside_training(model: torch.nn.Module) -> Iterator[None]:
    """For extra passes. Each leaves its gradients in `model.parameters()`.

    DDP and the compiler don't see them, since both would learn from them: the order of the
    buckets, or which shapes vary. FSDP2 reduces the gradients, even in a step that accumulates.
    """
    with ExitStack() as stack:
        if has_compiled_parts(model):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                stack.callback(vars(module).pop, "forward")
                vars(module)["forward"] = module.module.__call__
            for group in _sharded_groups(module):
                for name in ("reduce_grads", "all_reduce_grads"):
                    stack.callback(setattr, group, name, getattr(group, name))
                    setattr(group, name, True)
        yield


def has_compiled_parts(model: torch.nn.Module) -> bool:
    return any(map(_is_compiled, model.modules()))


def _is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _sharded_groups(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def owns_gradients(trainer: Any) -> str | None:
    """The name of a library that keeps the trainer's gradients where no check can read them."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        return "FSDP1"
    return None
