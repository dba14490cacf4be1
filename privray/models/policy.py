"""The policy: a causal language model as a function from pairs to their responses' log-probabilities."""

import copy
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from privray.models import attention
from privray.models.head import run_up_to_head, token_log_probs
from privray.models.norms import fuse_norms
from privray.models.packing import PackedSequence, TokenPair, pack, share_packed, share_padded

VOCABULARY = 128
# Windows and chunks are cut to this, so that a few tokens pass them.
REACH = 5
_REACHES = ("window", "window_size", "chunk_size", "floor_scale")
_LAYERS = 6


def miniature(config: Any) -> Any:
    """Make a small random model with a config's own code, in float32. The caller's random state is kept."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    _shrink(text)
    for tower in (getattr(config, name) for name in config.sub_configs):
        if tower is not text:
            _replace(tower, {"num_hidden_layers": 1, "depth": 1})
    kind = AutoModelForImageTextToText if "vision_config" in config.sub_configs else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False)
        # Fresh biases are zero and fresh attention is nearly uniform, which would hide mistakes.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=text.hidden_size**-0.5)
    return model.eval()


def _shrink(text: Any) -> None:
    """A head keeps its size, which rotary settings depend on. Every kind of layer stays."""
    depth, heads = text.num_hidden_layers, text.num_attention_heads
    by_layer = {name: own for name, own in vars(text).items() if isinstance(own, list) and len(own) == depth}
    layers = max([min(depth, _LAYERS), *(own.index(kind) + 1 for own in by_layer.values() for kind in own)])
    sizes = {
        **{name: own[:layers] for name, own in by_layer.items()},
        **{name: 32 for name in vars(text) if "intermediate_size" in name or name in ("n_inner", "ffn_dim")},
        **{name: VOCABULARY for name in vars(text) if name.startswith("vocab_size")},
        **{name: REACH for name in vars(text) if name.endswith(_REACHES) and type(vars(text)[name]) is int},
        "num_hidden_layers": layers,
        "hidden_size": 2 * (getattr(text, "head_dim", None) or text.hidden_size // heads),
        "num_attention_heads": 2,
        "num_key_value_heads": 2 if getattr(text, "num_key_value_heads", None) == heads else 1,
        "pad_token_id": 1,
    }
    _replace(text, sizes)


def _replace(config: Any, settings: dict[str, Any]) -> None:
    """Replace the settings that are in use, and leave the others unset."""
    for name, value in settings.items():
        if vars(config).get(getattr(config, "attribute_map", {}).get(name, name)):
            setattr(config, name, value)


# The padded path holds all of a pass's logits, several times over. This many take about 7 GiB in bf16.
MOST_PADDED_LOGITS = 1 << 29
_UNSCORED = -100
# A router's balancing loss is never trained on: it would tie the pairs of a pass together.
_PLAIN = {"use_cache": False, "output_router_logits": False}
_STATEFUL_LAYERS = ("linear", "mamba", "conv", "recurrent", "hybrid")


def why_not_packed(config: Any, max_length: int) -> str | None:
    """What keeps this model off the fast path, if anything does.

    No architecture is trusted by name. A miniature of the model must score a prefix tree as its own forward pass
    scores each branch. That leaves only what starts at lengths which the miniature does not reach.
    """
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ()
    if not hasattr(text, "num_attention_heads") or any(word in kind for kind in kinds for word in _STATEFUL_LAYERS):
        return f"the {config.model_type} architecture carries a state from token to token"
    if max_length > (limit := _steady_length(text)):
        return f"its attention changes with a sequence's length past {limit} tokens, which --max-length allows"
    try:
        if _packs_correctly(miniature(config)):
            return None
    except Exception as error:
        return f"the {config.model_type} architecture does not run on packed sequences ({type(error).__name__})"
    return f"the {config.model_type} architecture scores a packed sequence differently"


def _steady_length(text: Any) -> float:
    """Give the length up to which what a token sees depends on its position alone, and not on the whole pass."""
    ropes = getattr(text, "rope_parameters", None) or {}
    limits = [np.inf]
    for rope in [own for own in ropes.values() if isinstance(own, dict)] or [ropes]:
        if (kind := rope.get("rope_type", "default")) == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif kind not in ("default", "linear", "llama3", "yarn", "proportional"):
            limits.append(text.max_position_embeddings if kind == "dynamic" else 0)
    return min(limits)


@torch.no_grad()
def _packs_correctly(model: Any) -> bool:
    a, b, c, d = np.random.default_rng(0).integers(VOCABULARY, size=(4, REACH + 2), dtype=np.int32)
    pairs = [TokenPair(a, (b, c)), TokenPair(np.append(a, b[:2]), (d, d[:3])), TokenPair(c, (a, d))]
    own = Policy(model, packed=False)(pairs)
    return type(model.get_output_embeddings()) is nn.Linear and torch.allclose(
        Policy(model, packed=True)(pairs), own, rtol=2e-5, atol=0
    )


class _OnlyWhereRead:
    """Runs the last layer's MLP at `positions` only. Nothing reads its output at a prompt's other tokens."""

    positions: Tensor

    def __init__(self, mlp: Any) -> None:
        self._forward = mlp.forward
        mlp.forward = self

    def __call__(self, hidden: Tensor) -> Any:
        positions = self.positions.to(hidden.device)
        result = self._forward(hidden.index_select(1, positions))
        # A mixture of experts may give its router's scores too.
        output, *rest = result if isinstance(result, tuple) else (result,)
        output = output.new_zeros(hidden.shape).index_copy(1, positions, output)
        return (output, *rest) if rest else output


class Policy(nn.Module):
    """`forward` gives float32 [pairs, responses]: each response's log-probability, summed over its scored tokens.

    `model` is a transformers causal LM, perhaps inside a peft wrapper. Dropout is off, as the policy
    must equal its reference at the first step.
    """

    def __init__(self, model: Any, *, packed: bool) -> None:
        super().__init__()
        self.model = model.eval()
        self.packed = packed
        if packed:
            self.causal_lm.set_attn_implementation(attention.NAME)
            fuse_norms(self.causal_lm.get_decoder())
            mlp = getattr(self.last_block(), "mlp", None)
            self._last_mlp = _OnlyWhereRead(mlp) if mlp and len(signature(mlp.forward).parameters) == 1 else None

    @property
    def causal_lm(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    def blocks(self) -> list[nn.Module]:
        """The decoder layers: the units of sharding and of activation checkpointing."""
        names = self.causal_lm._no_split_modules or ()
        found = [module for module in self.model.modules() if type(module).__name__.removeprefix("FSDP") in names]
        # Some models name a part of a layer too.
        parts = {part for module in found for child in module.children() for part in child.modules()}
        return [module for module in found if module not in parts]

    def last_block(self) -> nn.Module:
        """The language model's, where a vision tower has blocks too."""
        own = set(self.causal_lm.get_decoder().modules())
        return ([block for block in self.blocks() if block in own] or self.blocks())[-1]

    def share(self, pairs: Sequence[TokenPair], workers: int, row_tokens: int) -> list[list[list[int]]]:
        """Give each worker its passes, as indexes into `pairs`."""
        if self.packed:
            return share_packed(pairs, workers, row_tokens)
        vocabulary = self.causal_lm.config.get_text_config().vocab_size
        return share_padded(pairs, workers, min(row_tokens, MOST_PADDED_LOGITS // vocabulary))

    def forward(self, pairs: Sequence[TokenPair]) -> Tensor:
        # FSDP hooks onto the output, and cannot do that safely on a view.
        return (self._packed if self.packed else self._padded)(pairs).view(len(pairs), -1).clone()

    @property
    def _device(self) -> torch.device:
        return self.causal_lm.get_input_embeddings().weight.device

    def _inputs(self, packed: PackedSequence, read: NDArray[np.int64]) -> dict[str, Any]:
        """The model's arguments, for a pass whose hidden states are needed at `read` only."""
        input_ids, position_ids, keys, positions = (
            torch.as_tensor(array, device=self._device)
            for array in (packed.input_ids[None], packed.position_ids[None], packed.keys, read)
        )
        if self._last_mlp:
            self._last_mlp.positions = positions
        layout = attention.PairLayout(keys, packed.runs)
        return {"input_ids": input_ids, "position_ids": position_ids, "pair_layout": layout, **_PLAIN}

    def _packed(self, pairs: Sequence[TokenPair]) -> Tensor:
        packed, head = pack(pairs), self.causal_lm.get_output_embeddings()
        read, places = np.unique(packed.sources, return_inverse=True)
        hidden, squash = run_up_to_head(self.causal_lm, **self._inputs(packed, read))
        sources, rows, targets, owners = (
            torch.as_tensor(array, device=head.weight.device) for array in (read, places, packed.targets, packed.owners)
        )
        hidden = hidden[0].to(head.weight.device).index_select(0, sources)
        tokens = token_log_probs(hidden, head, squash, rows, targets)
        # Summed in float64: the objective takes small differences of these large sums.
        sums = tokens.new_zeros(int(packed.owners[-1]) + 1, dtype=torch.float64)
        return sums.index_add(0, owners, tokens.double()).float()

    def _padded(self, pairs: Sequence[TokenPair]) -> Tensor:
        """The model's own forward pass, with one right-padded sequence for each response."""
        device = self._device
        sequences = [(pair.prompt, response) for pair in pairs for response in pair.responses]
        inputs = [torch.tensor([*prompt, *response[:-1]], dtype=torch.long) for prompt, response in sequences]
        input_ids = nn.utils.rnn.pad_sequence(inputs, batch_first=True).to(device)
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(ids) for ids in inputs], batch_first=True).to(device)
        logits = self.model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits
        sums = []
        masks = [mask for pair in pairs for mask in pair.masks]
        for own, (prompt, response), is_scored in zip(logits, sequences, masks, strict=True):
            scored = own[len(prompt) - 1 : len(prompt) - 1 + len(response)].float()
            targets = torch.tensor(np.where(is_scored, response, _UNSCORED), dtype=torch.long, device=scored.device)
            sums.append(-nn.functional.cross_entropy(scored, targets, ignore_index=_UNSCORED, reduction="sum"))
        return torch.stack(sums)
