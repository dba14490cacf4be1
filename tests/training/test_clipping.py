from itertools import count, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks import opacus_peer
from privray import InputError, PrivRayError
from privray.mechanisms.dp_sgd import gradient, hooks, operations
from privray.mechanisms.dp_sgd.pair_gradients import Dense
from privray.models.packing import TokenPair
from privray.models.policy import Policy
from tests import clipped, families, tiny
from tests.clipped import FORMS, build, check, clipped_sum, clipper_for, loss_of, norm_of, plain_sum
from tests.workers import on_workers

# peft cannot adapt Mamba's layers.
MODELS = [case for case in product(tiny.CONFIGS, [False, True]) if case != ("recurrent", True)]


@pytest.fixture(params=FORMS)
def either_form(request, monkeypatch):
    monkeypatch.setattr(operations, "_DENSE_BONUS", FORMS[request.param])


@pytest.mark.parametrize(("name", "lora"), MODELS)
def test_the_sum_equals_a_plain_loop_over_pairs(name, lora, either_form, process_group):
    check(name, lora)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "qwen3"])
@pytest.mark.parametrize(
    "settings", [{"recompute": True}, {"opacus": True}, {"dtype": torch.bfloat16, "tolerance": 0.08}], ids=str
)
def test_checkpointing_opacus_and_bf16_give_the_same_sum(name, settings, process_group):
    check(name, **settings)
    check(name, lora=True, **settings)


def test_the_padding_token_gets_no_gradient_as_in_autograd(process_group):
    check("llama-untied", changes={"pad_token_id": int(tiny.random_pairs(1, seed=1)[0].prompt[0])})


def test_sft_clips_a_prompt_with_its_one_response(either_form, process_group):
    pairs = [TokenPair(pair.prompt, pair.responses[:1]) for pair in tiny.random_pairs(6)]
    expected, _, clip_norm = plain_sum(build("llama"), pairs)
    tiny.assert_same(clipped_sum(clipper_for(build("llama"), clip_norm), pairs), expected)


def check_against_opacus(name, lora, mode):
    pairs = tiny.random_pairs(5, seed=2)
    clip_norm, model = plain_sum(build(name, lora), pairs)[2], build(name, lora)
    peer = opacus_peer.OpacusTrainer(model, mode, gradient.CLIPPED_SHARE * clip_norm, 0, len(pairs))
    for rows in (pairs[:2], pairs[2:]):
        peer.add(loss_of(opacus_peer.log_probs(peer.model, rows, share_prompt=lora)), is_last=len(rows) == 3)
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    tiny.assert_same(clipped_sum(clipper_for(build(name, lora), clip_norm), pairs), expected)


OPACUS_CASES = [
    ("llama", False, "hooks"),
    ("llama", False, "fast"),
    ("llama", True, "ghost"),
    ("mistral", False, "ghost"),
    ("gpt_neox", False, "hooks"),
]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(("name", "lora", "mode"), OPACUS_CASES)
def test_the_sum_equals_opacuss(name, lora, mode, process_group):
    check_against_opacus(name, lora, mode)


def check_a_broken_pair(poison, **settings):
    pairs, clipper = tiny.random_pairs(5), clipper_for(build("llama"), 0.01, row_tokens=999, **settings)

    def losses(indexes, log_probs):
        return loss_of(log_probs) * torch.tensor([poison if index == 4 else 1.0 for index in indexes])

    tiny.assert_same(clipped_sum(clipper, pairs, losses), clipped_sum(clipper, pairs[:4], losses))


@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 1e38])
@pytest.mark.parametrize("settings", [{}, {"recompute": True}, {"opacus": True}], ids=str)
def test_a_non_finite_pair_counts_as_zero_and_spares_the_others(poison, settings, either_form, process_group):
    check_a_broken_pair(poison, **settings)


def test_a_pair_whose_activations_are_nan_counts_as_zero(either_form, process_group):
    model, pairs = build("llama-untied"), tiny.random_pairs(4)
    unused = min(set(range(100, 600)) - {t for pair in pairs for part in (pair.prompt, *pair.responses) for t in part})
    model.get_input_embeddings().weight.data[unused] = torch.nan
    broken = TokenPair(np.append(pairs[0].prompt, np.int32(unused)), pairs[0].responses)
    clipper = clipper_for(model, 0.01, row_tokens=999)
    tiny.assert_same(clipped_sum(clipper, [*pairs[:2], broken, *pairs[2:]]), clipped_sum(clipper, pairs))


_TOKENS = st.lists(st.integers(0, 5), min_size=1, max_size=12).map(lambda ids: np.array(ids, np.int32))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_adding_any_pair_moves_the_sum_by_at_most_the_clip_norm(name, either_form, process_group):
    clipper, others, moves = clipper_for(build(name), 1e-3), tiny.random_pairs(3), []
    before = clipped_sum(clipper, others)

    # So few distinct tokens make repeats, shared starts and nearly equal responses common.
    @settings(max_examples=25)
    @given(_TOKENS, _TOKENS, _TOKENS, st.sampled_from([1.0, 1e6]))
    def move(prompt, first, second, scale):
        def losses(indexes, log_probs):
            return loss_of(log_probs) * torch.tensor([scale if index == 3 else 1.0 for index in indexes])

        after = clipped_sum(clipper, [*others, TokenPair(prompt, (first, second))], losses)
        moves.append(norm_of({key: after[key] - before[key] for key in before}))

    move()
    assert 0.998e-3 < max(moves) <= 1e-3


def on_two_workers(_):
    # Tiny weights would all take the once-a-step exchange.
    gradient._SMALL = 1200
    for name, lora in MODELS:
        check(name, lora)
    for case in OPACUS_CASES:
        check_against_opacus(*case)
    for name in ("llama", "gpt2"):
        check(name, opacus=True)
        check(name, recompute=True)
    check("gpt_oss")
    operations._DENSE_BONUS = FORMS["ghost"]
    check("gpt_oss", recompute=True)
    check("llama", count=1, changes={"vocab_size": 601})
    check("llama", lora=True, recompute=True, dtype=torch.bfloat16, tolerance=0.08)
    check_a_broken_pair(float("nan"))
    assert norm_of(clipped_sum(clipper_for(build("llama"), 1), [])) == 0


@pytest.mark.slow
def test_two_workers_give_the_same_sums_with_unequal_and_empty_shares(tmp_path):
    on_workers(2, on_two_workers, tmp_path)


def test_a_weight_that_is_also_read_behind_its_layers_back_is_clipped_whole(either_form, process_group):
    def odd_model():
        model = build("mistral")
        mlp = model.model.layers[1].mlp
        up, gate, down = mlp.up_proj, mlp.gate_proj, mlp.down_proj
        mlp.forward = lambda hidden: down(up(down(gate(hidden))) + hidden @ down.weight)
        return model

    pairs = tiny.random_pairs(4)
    expected, _, clip_norm = plain_sum(odd_model(), pairs)
    tiny.assert_same(clipped_sum(clipper_for(odd_model(), clip_norm), pairs), expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "mixtral", "llama4"])
def test_no_large_gradient_is_held_whole_unless_it_is_the_heads(name, monkeypatch, process_group):
    monkeypatch.setattr(operations, "_DENSE_BONUS", FORMS["ghost"])
    model = build(name)
    clipper, head = clipper_for(model, 1, packed=False), model.get_output_embeddings().weight
    _, gradients, _ = clipper._backward(tiny.random_pairs(1), [0], lambda _, log_probs: loss_of(log_probs))
    whole = [key for key, own in gradients.items() if isinstance(own, Dense) and model.get_parameter(key) is not head]
    assert max(gradients[key].values.numel() for key in whole) < 32 * 32
    assert all(weight.grad is None for weight in model.parameters())


def test_pairs_do_not_compete_for_an_experts_capacity(process_group):
    def drop_late_tokens(_, arguments):
        hidden, chosen, shares = arguments
        place_in_line = functional.one_hot(chosen).sum(1).cumsum(0).gather(1, chosen)
        return hidden, chosen, shares * (place_in_line <= 8)

    model, pairs = families.model("mixtral"), tiny.random_pairs(4, seed=1)
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(drop_late_tokens)
    clipper = clipper_for(model, 1e-3, packed=False, row_tokens=999)
    with torch.no_grad():
        crowded = Policy(model, packed=False)(pairs)
    assert not torch.allclose(crowded, clipper.model.score(pairs), atol=1e-3)
    alone = [clipped_sum(clipper, [pair]) for pair in pairs]
    tiny.assert_same(clipped_sum(clipper, pairs), {key: sum(own[key] for own in alone) for key in alone[0]}, 1e-6)


def test_a_model_that_remembers_a_pass_is_refused_by_its_layer():
    hooks.require_no_memory(build("recurrent"))
    model = build("llama")
    mlp = model.model.layers[1].mlp
    mlp.register_buffer("load", torch.zeros(()))
    mlp.register_forward_pre_hook(lambda _, inputs: setattr(mlp, "load", mlp.load + inputs[0].abs().mean()))
    with pytest.raises(InputError, match=r"layers\.1\.mlp keeps load"):
        hooks.require_no_memory(model)


def lone_norms(clipper):
    """Each of some pairs' clipped norms, as a share of what pairs are clipped to."""
    return [norm_of(clipped_sum(clipper, [pair])) / (gradient.CLIPPED_SHARE * 1e-3) for pair in tiny.random_pairs(8)]


def test_a_pair_in_bf16_is_clipped_to_float32s_precision(either_form, process_group):
    norms = lone_norms(clipper_for(build("llama"), 1e-3, dtype=torch.bfloat16))
    assert 1 - 1e-3 < min(norms) <= max(norms) < 1 + 1e-6


def test_a_callers_low_precision_settings_do_not_reach_the_norms(monkeypatch, process_group):
    monkeypatch.setattr(operations, "_DENSE_BONUS", FORMS["ghost"])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            norms = lone_norms(clipper_for(build("llama"), 1e-3))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 1 - 1e-3 < min(norms) <= max(norms) < 1 + 1e-6


def test_the_bound_holds_under_checkpointing_when_no_two_passes_are_alike(either_form, process_group):
    model, scales = build("llama"), count(1)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, output: output * (1 + next(scales) % 3))
    norms = lone_norms(clipper_for(model, 1e-3, recompute=True))
    assert 1 - 1e-3 < max(norms) < 1 + 1e-6


def test_a_model_that_is_clipped_refuses_two_pairs_in_a_pass(process_group):
    model = clipper_for(build("llama"), 1).model
    with pytest.raises(PrivRayError, match="one pair"):
        model.run(tiny.random_pairs(2), [0, 1])


def test_an_audits_norms_are_a_plain_loops_and_leave_no_gradient(process_group):
    pairs, clipper = tiny.random_pairs(5), clipper_for(build("llama"), 1)
    norms = clipper.norms(pairs, lambda _, log_probs: loss_of(log_probs))
    assert norms.tolist() == pytest.approx(plain_sum(build("llama"), pairs)[1], rel=1e-3)
    assert all(weight.grad is None for weight in clipper.model.trainable.values())


def steps_with_weights_held(_):
    """Weights that stayed gathered must not outlive the step that changes them."""
    pairs, sums = tiny.random_pairs(5, seed=1), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("privray.mechanisms.dp_sgd.gradient._SMALL", 0)
        for spare_bytes in (0, 100_000, 10**9):
            clipper = clipped.clipper_for(clipped.build("llama"), 1.0, spare_bytes=spare_bytes)
            optimizer = torch.optim.SGD(clipper.model.trainable.values(), lr=0.1)
            clipped.clipped_sum(clipper, pairs)
            optimizer.step()
            clipper.model.score(pairs)
            optimizer.step()
            sums.append(clipped.clipped_sum(clipper, pairs))
    for held in sums[1:]:
        tiny.assert_same(held, sums[0], 1e-4)


@pytest.mark.slow
def test_spare_memory_changes_what_moves_between_workers_and_not_the_sum(tmp_path):
    on_workers(2, steps_with_weights_held, tmp_path)
