"""What a worker will need in memory, time and disk, from a model's config alone. These are estimates."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

# Python, torch and its kernels.
_PROCESS_BYTES = 3 << 28
# Values that a layer keeps for its backward pass, for each token and unit of width.
_ACTIVATIONS = 20
# The driver, NCCL and the allocator's fragments take the rest of a GPU.
USABLE = 0.9
# These are fitted to `benchmarks.rehearsal`, whose own rates are assumed. `_FLOPS` is an H100's over a whole step.
_FLOPS = 420e12
# The host's seconds to launch one layer's kernels for a pass, by whether it has LoRA and whether it clips pairs.
_LAUNCHES = {(False, False): 2e-3, (True, False): 4e-3, (False, True): 3e-3, (True, True): 5e-3}
# Bytes a second inside a node, and between nodes.
_LINK = (350e9, 150e9)
# To upload and add one weight's noise.
_NOISE_SECONDS = 0.7e-9


class PassShape(NamedTuple):
    """How a model is trained, as far as its memory goes. A `lora_rank` of 0 trains every weight."""

    workers: int
    lora_rank: int
    value_bytes: int
    row_tokens: int
    quantized: bool = False
    clips_pairs: bool = False

    def for_dp_sgd(self, max_length: int) -> "PassShape":
        """DP-SGD's pass is one pair, which is at most two whole sequences."""
        return self._replace(row_tokens=2 * max_length, clips_pairs=True)


@dataclass(frozen=True)
class ModelSize:
    """`outer` counts the parameters outside the layers, and `lora` those of an adapter of rank 1."""

    parameters: int
    outer: int
    lora: int
    layers: int
    width: int
    vocabulary: int
    # The most logits that a pass holds at once, however many tokens it has.
    most_logits: int
    # The parameters that multiply each token: not the embedding's, nor those of experts that it is not sent to.
    active: int

    @staticmethod
    def of(config: Any) -> "ModelSize":
        from privray.models.head import MOST_PACKED_LOGITS
        from privray.models.loading import skeleton
        from privray.models.policy import MOST_PADDED_LOGITS, why_not_packed

        model = skeleton(config)
        outer = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        matrices = [weight for weight in model.parameters() if weight.ndim == 2 and weight not in outer]
        text = config.get_text_config()
        experts = [weight for weight in model.parameters() if weight.ndim == 3 and len(weight) > 1]
        chosen = getattr(text, "num_experts_per_tok", None)
        idle = sum(weight.numel() - chosen * weight[0].numel() for weight in experts) if chosen else 0
        return ModelSize(
            active=model.num_parameters() - idle - (len(outer) - 1) * model.get_input_embeddings().weight.numel(),
            parameters=model.num_parameters(),
            outer=sum(weight.numel() for weight in outer),
            lora=sum(sum(weight.shape) for weight in matrices),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            vocabulary=text.vocab_size,
            most_logits=MOST_PADDED_LOGITS if why_not_packed(config, 1) else MOST_PACKED_LOGITS,
        )

    def to_train(self, shape: PassShape, recompute: bool) -> int:
        """Estimate one worker's bytes."""
        workers, lora_rank, value_bytes, row_tokens, quantized, clips_pairs = shape
        # A trained weight has a gradient and AdamW's two moments, all in float32.
        sharded = 16 * self.lora * lora_rank + value_bytes * self.parameters if lora_rank else 16 * self.parameters
        # NF4 takes half a byte, and a float32 scale for each 64 values, which every worker has.
        packed = self.parameters - self.outer if quantized else 0
        sharded += packed // 2 + workers * packed // 16 - value_bytes * packed
        # DP-SGD exchanges one gradient at a time, and the largest is an embedding's.
        gradients = 0 if lora_rank else 4 * (self.vocabulary * self.width if clips_pairs else self._gathered)
        gathered = self._gathered * value_bytes + gradients if workers > 1 or value_bytes == 2 else 0
        # A layer with a wide MLP keeps more than its width says.
        a_layer = max(_ACTIVATIONS * self.width, int(1.05 * self.lora / self.layers))
        kept = self.layers * self.width + a_layer if recompute else self.layers * a_layer
        # Logits, their gradient and a copy of it, and in float32 their softmax and its gradient.
        logits = (3 * value_bytes + 8) * min(row_tokens * self.vocabulary, self.most_logits)
        activations = kept * value_bytes * row_tokens
        if clips_pairs and not lora_rank:
            # A pair's gradient waits for its norm as each layer's factors, which replace that layer's activations.
            activations = max(activations, value_bytes * min(self.parameters, row_tokens * self.lora))
        return _PROCESS_BYTES + sharded // workers + gathered + logits + activations

    @property
    def _gathered(self) -> int:
        """FSDP holds these whole: the outer weights, the layer that runs and the next one."""
        return self.outer + 2 * (self.parameters - self.outer) // self.layers

    def fit(self, shape: PassShape, gpu_memory: int | None, recompute: bool | None = None) -> tuple[bool, int]:
        """Give whether to recompute activations, which by default is only if they do not fit, and the bytes left."""
        if gpu_memory is None:
            return bool(recompute), 0
        room = int(USABLE * gpu_memory)
        recompute = self.to_train(shape, False) > room if recompute is None else recompute
        left = room - self.to_train(shape, recompute)
        # Once every layer stays gathered, none needs room to be gathered into.
        is_all_held = left >= shape.value_bytes * self.parameters
        return recompute, max(0, left) + (shape.value_bytes * self._gathered if is_all_held else 0)

    def seconds_a_step(self, shape: PassShape, recompute: bool, pairs: int, tokens_each: float) -> float:
        """Model a step of so many `pairs`, over all the workers, on H100s."""
        each = pairs / shape.workers
        if shape.clips_pairs:
            # Pairs fall to workers at random, and a step waits for the worker with the most.
            each += math.sqrt(2 * each * math.log(shape.workers))
        flops = (4 + 2 * (not shape.lora_rank) + 2 * recompute) * self.active * tokens_each
        passes = each if shape.clips_pairs else math.ceil(each * tokens_each / shape.row_tokens)
        launching = passes * self.layers * _LAUNCHES[bool(shape.lora_rank), shape.clips_pairs] * (1 + recompute / 3)
        # Weights are gathered twice, and trained ones' gradients are exchanged in float32.
        link = math.inf if shape.workers == 1 else _LINK[shape.workers > 8]
        moving = (1 if shape.clips_pairs else passes) * (4 if shape.lora_rank else 8) * self.parameters / link
        trained = shape.lora_rank * self.lora or self.parameters
        noising = shape.clips_pairs * _NOISE_SECONDS * trained / shape.workers
        return max(each * flops / _FLOPS, launching, moving) + noising

    def seconds_to_score(self, tokens: float) -> float:
        return 2 * self.active * tokens / _FLOPS

    def disk_bytes(self, lora_rank: int) -> int:
        """Count the base, two checkpoints with AdamW's moments, the best weights so far, and the saved model."""
        trained = lora_rank * self.lora or self.parameters
        return 2 * self.parameters + (2 * 12 + 4 + (4 if lora_rank else 2)) * trained

    def to_generate(self, gpus: int, value_bytes: int) -> int:
        """Estimate one GPU's bytes, with the least room for an attention cache."""
        return _PROCESS_BYTES + int(1.15 * value_bytes * self.parameters) // gpus
