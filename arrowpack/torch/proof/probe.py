"""Running small batches through a user's model, and leaving the model as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arrowpack.errors import InvalidTypeError
from arrowpack.torch.collate.batching.masks import LayerType, layer_types
from arrowpack.torch.collate.results import DECODER_SEQUENCE_IDS, SEQUENCE_IDS
from arrowpack.torch.engine.wrapper import argument_names
from arrowpack.torch.internals import pretrained_in, text_config
from arrowpack.torch.proof.precision import float32_tolerance, lowest_tolerance
from arrowpack.torch.proof.state import changed, in_training

# A short probe can't reach a real window or chunk, so these are lowered while it runs.
SHORT = 6
_LIMITS = (
    *("sliding_window", "sliding_window_size", "attention_chunk_size", "local_attention"),
    "floor_scale",  # Llama 4 scales attention by the index in the row, in steps of this size
    "expert_capacity",  # Switch Transformers drops the tokens of a row that pass it
)
IDS = 4096
"""Random tokens are below this."""


@dataclass(frozen=True)
class Problem:
    """Why a trial failed. The text is a clause for a message."""

    text: str

    def __str__(self) -> str:
        return self.text


class Crash(Problem):
    """The batch can't be made, or the model can't run on it."""


def crash(name: str, error: Exception) -> Crash:
    return Crash(f"{name} fails: {type(error).__name__}: {str(error).rstrip('.'):.300}")


class Probe:
    """A model, and the means to run small random batches through it."""

    def __init__(self, model: Any, whole: Any = None) -> None:
        self.model = model
        self.whole = model if whole is None else whole
        """The model of which `model` is a part."""
        # PEFT wraps the transformers model.
        inner: Any = pretrained_in(model) or model
        self.inner = inner
        self.name = type(self.inner).__name__
        self.root_config: Any = getattr(self.inner, "config", None)
        self.inputs = frozenset(argument_names(self.inner))
        self.is_seq2seq = "decoder_input_ids" in self.inputs and getattr(
            self.root_config, "is_encoder_decoder", False
        )
        self.output_column = "labels" if self.is_seq2seq else "input_ids"
        """The column whose shape the model's output has."""
        self.config = self._encoder_config = text_config(self.root_config)
        self.embedding = self._decoder_embedding = _input_embedding(self.inner)
        self.vocabulary_size: int = (
            getattr(self.config, "vocab_size", 0) or self.embedding.num_embeddings
        )
        if self.is_seq2seq:
            self._encoder_config = text_config(getattr(self.root_config, "encoder", self.config))
            self.embedding = _input_embedding(inner.get_encoder())
            self._decoder_embedding = _input_embedding(inner.get_decoder())
            self.vocabulary_size = min(
                getattr(embedding, "num_embeddings", self.vocabulary_size)
                for embedding in (self.embedding, self._decoder_embedding)
            )
        self.real_layers = {causal: self._layers(causal) for causal in (True, False)}
        weight = next(self.embedding.parameters())
        self.device = torch.device("cpu") if weight.is_meta else weight.device  # meta: offloaded
        self.dtype = getattr(self.inner, "dtype", weight.dtype)
        self.tolerance = lowest_tolerance(self.whole, self.device)
        """The relative error of a token's output that rounding can explain."""
        self.is_float32 = False
        """Whether all that it runs is known to be computed in float32."""
        self.is_widened = False
        """Whether the model would compute in a lower precision by itself."""
        self.is_twin = False
        self._random = np.random.default_rng(0)

    def use_float32(self, is_widened: bool) -> None:
        self.tolerance = float32_tolerance(self.device)
        self.is_float32 = True
        self.is_widened = is_widened

    @property
    def is_exact(self) -> bool:
        """Whether no fault can hide in its rounding."""
        return self.is_float32 and self.device.type == "cpu"

    def typical(self, gaps: torch.Tensor) -> float:
        """The usual error of a token. Below float32, a near tie sends a few to other experts."""
        return float(gaps.mean() if self.is_float32 else gaps.median())

    def tokens(self, count: int) -> list[int]:
        """Random ids that the model's config gives no meaning to."""
        size = self.vocabulary_size
        settings = {
            **getattr(self.root_config, "__dict__", {}),
            **getattr(self.config, "__dict__", {}),
        }
        special = [value for name, value in settings.items() if name.endswith(("_id", "_index"))]
        ids = np.arange(min(size // 8, 1000), min(size, IDS))
        ids = ids[~np.isin(ids, [token for token in special if isinstance(token, int)])]
        return list(self._random.choice(ids, count, replace=len(ids) < count).tolist())

    def noise(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return self._random.standard_normal(shape, np.float32)

    def shortened(self, layers: tuple[LayerType, ...], causal: bool) -> tuple[LayerType, ...]:
        """If these are the model's real layers, what they are while its windows are short."""
        return self._layers(causal) if layers == self.real_layers[causal] else layers

    def _layers(self, causal: bool) -> tuple[LayerType, ...]:
        return layer_types(self.config if causal else self._encoder_config, causal)

    def moved(self, values: Any) -> Any:
        """On the model's device. Arrays become tensors, with floats in the model's precision."""
        if isinstance(values, Mapping):
            return {name: self.moved(value) for name, value in values.items()}
        if isinstance(values, np.ndarray):
            values = torch.tensor(values, dtype=self.dtype if values.dtype.kind == "f" else None)
        if not isinstance(values, torch.Tensor):
            return values
        if self.is_twin and values.is_floating_point():  # a mask has the real model's precision
            values = values.to(self.dtype)
        return values.to(self.device)

    def run(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """The model's output for each token, with the batch's first two axes."""
        with torch.no_grad():
            return self._forward(batch).float().cpu()

    def _forward(self, batch: Mapping[str, Any]) -> torch.Tensor:
        unused = {SEQUENCE_IDS, DECODER_SEQUENCE_IDS, "labels"} - {self.output_column}
        output = self.model(**self.moved({name: batch[name] for name in batch.keys() - unused}))
        shape = batch[self.output_column].shape
        values = output.values() if isinstance(output, Mapping) else output
        for value in [output] if isinstance(output, torch.Tensor) else values:
            if isinstance(value, torch.Tensor) and value.shape[:2] == shape:
                return value.reshape(*value.shape[:2], -1)
        raise InvalidTypeError(
            f"{self.name} gives no output per token, so it can't tell packed sequences apart. Use "
            "its base model, and pool each sequence with split_sequences."
        )

    def depends(
        self, batch: Mapping[str, Any], outputs: torch.Tensor, tokens: torch.Tensor, column: str
    ) -> bool:
        """Whether the `outputs` depend on the `tokens` of a column. Both are masks."""
        others = batch[column].clone()
        others[tokens] = others.new_tensor(self.tokens(int(tokens.sum())))
        before, gradient = self._gradient(batch, outputs, column)
        if gradient is not None and gradient[tokens].max() > 1e-7 * gradient[~tokens].max():
            return True
        # Gradients miss what the model reads from the ids directly. Experts round differently when
        # other tokens change, so beside a gradient a small change is no proof.
        change = errors(self.run({**batch, column: others})[outputs], before[outputs])
        if gradient is None:
            return bool(self.tolerance < np.inf and change.max() > min(self.tolerance, 1e-3))
        return bool(self.typical(change) > self.tolerance)

    def _gradient(
        self, batch: Mapping[str, Any], outputs: torch.Tensor, column: str
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The output, and how much each token's embedding affects `outputs`.

        That is exactly 0 for a token that they can't see, in any precision.
        """
        embedded: list[torch.Tensor] = []

        def track(_module: Any, _inputs: Any, result: torch.Tensor) -> torch.Tensor:
            embedded.append(result.detach().requires_grad_())
            return embedded[-1].clone()

        # If both sides share one module, the encoder calls it first.
        is_source = column == "input_ids"
        embedding = self.embedding if is_source else self._decoder_embedding
        call = 0 if is_source else -1
        with embedding.register_forward_hook(track), torch.enable_grad():
            try:
                output = self._forward(batch).float()
                chosen = output[outputs.to(output.device)]
                weights = torch.from_numpy(self.noise(chosen.shape))
                [gradient] = torch.autograd.grad(chosen, embedded[call], weights.to(chosen.device))
            except Exception:  # some models have no backward pass in evaluation mode
                return self.run(batch), None
        sizes = gradient.float().norm(dim=-1).cpu()
        is_usable = sizes.shape == batch[column].shape and sizes.isfinite().all() and sizes.any()
        return output.detach().cpu(), sizes if is_usable else None

    def in_both_modes(self, check: Callable[[], Problem | None]) -> Problem | None:
        """The first problem that a check finds in evaluation mode, and then in training mode."""
        if (found := check()) is not None:
            return found
        with self.training() as can_run:
            found = check() if can_run else None
        return found and replace(found, text=f"in training mode, {found}")

    @contextmanager
    def training(self) -> Iterator[bool]:
        """Yields whether the model runs. If noise is left, only a gradient can show a fault."""
        ids = np.array([self.tokens(9)])
        tolerance = self.tolerance
        with in_training(self.model):
            outputs = []
            with suppress(Exception):
                outputs = [self.run({"input_ids": ids, self.output_column: ids}) for _ in range(2)]
            if outputs and errors(*outputs).mean() > tolerance / 8:
                self.tolerance = np.inf
            try:
                yield bool(outputs)
            finally:
                self.tolerance = tolerance

    @contextmanager
    def with_short_windows(self, longest: int | None = None) -> Iterator[None]:
        """Lower each window or chunk that a sequence of up to `longest` tokens could pass."""
        with ExitStack() as stack:
            for config in (self.config, self._encoder_config):
                sizes = {name: getattr(config, "__dict__", {}).get(name) for name in _LIMITS}
                short = {
                    name: SHORT
                    for name, size in sizes.items()
                    if type(size) is int and SHORT < size < (longest or size + 1)
                }
                stack.enter_context(changed(self.model, config, short))
            yield


def errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative error of each token's output. Models set some logits to minus infinity."""
    is_fixed = (found == expected) & (expected.abs() > 1e30)
    found, expected = found.masked_fill(is_fixed, 0), expected.masked_fill(is_fixed, 0)
    ratios: torch.Tensor = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return ratios.nan_to_num(torch.inf)


def _input_embedding(model: Any) -> Any:
    with suppress(AttributeError, NotImplementedError):
        if isinstance(found := model.get_input_embeddings(), torch.nn.Module):
            return found
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            return module
    raise InvalidTypeError(f"{type(model).__name__} has no embedding, so it takes no input_ids.")
