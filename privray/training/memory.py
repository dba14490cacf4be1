"""What a worker will need in memory, from a model's config alone. These are estimates."""

from dataclasses import dataclass
from typing import Any

# Python, torch and its kernels.
_PROCESS_BYTES = 3 << 28
# Values that a layer keeps for its backward pass, for each token and unit of width.
_ACTIVATIONS = 24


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

    @staticmethod
    def of(config: Any) -> "ModelSize":
        from privray.models.head import MOST_PACKED_LOGITS
        from privray.models.loading import skeleton
        from privray.models.policy import MOST_PADDED_LOGITS, why_not_packed

        model = skeleton(config)
        outer = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        matrices = [weight for weight in model.parameters() if weight.ndim == 2 and weight not in outer]
        text = config.get_text_config()
        return ModelSize(
            parameters=model.num_parameters(),
            outer=sum(weight.numel() for weight in outer),
            lora=sum(sum(weight.shape) for weight in matrices),
            layers=text.num_hidden_layers,
            width=text.hidden_size,
            vocabulary=text.vocab_size,
            most_logits=MOST_PADDED_LOGITS if why_not_packed(config, 1) else MOST_PACKED_LOGITS,
        )

    def to_train(
        self,
        workers: int,
        lora_rank: int,
        value_bytes: int,
        row_tokens: int,
        recompute: bool,
        *,
        quantized: bool = False,
    ) -> int:
        """Estimate one worker's bytes. A rank of 0 trains every weight."""
        # A trained weight has a gradient and AdamW's two moments, all in float32.
        sharded = 16 * self.lora * lora_rank + value_bytes * self.parameters if lora_rank else 16 * self.parameters
        # NF4 takes half a byte, and a float32 scale for each 64 values, which every worker has.
        packed = self.parameters - self.outer if quantized else 0
        sharded += packed // 2 + workers * packed // 16 - value_bytes * packed
        # FSDP holds the outer weights, the layer that runs and the next one whole, with their gradients.
        whole = self.outer + 2 * (self.parameters - self.outer) // self.layers
        gathered = whole * (value_bytes + (0 if lora_rank else 4)) if workers > 1 or value_bytes == 2 else 0
        kept = self.layers + _ACTIVATIONS if recompute else self.layers * _ACTIVATIONS
        # Logits, their gradient and a copy of it, and in float32 their softmax and its gradient.
        logits = (3 * value_bytes + 8) * min(row_tokens * self.vocabulary, self.most_logits)
        return _PROCESS_BYTES + sharded // workers + gathered + logits + kept * value_bytes * row_tokens * self.width

    def to_generate(self, gpus: int, value_bytes: int) -> int:
        """Estimate one GPU's bytes, with the least room for an attention cache."""
        return _PROCESS_BYTES + int(1.15 * value_bytes * self.parameters) // gpus


def is_tight(config: Any, row_tokens: int, gpu_memory: int | None) -> bool:
    """Say whether a pass's activations pass a fifth of a GPU."""
    activations = 2 * _ACTIVATIONS * row_tokens * config.num_hidden_layers * config.hidden_size
    return gpu_memory is not None and activations > gpu_memory / 5
