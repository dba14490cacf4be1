import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from privray.generation.protocols import Candidate
from privray.reward.encoder import Describers, Encoder, LinearScorer
from privray.reward.linear import Features, Rewards
from privray.runtime.capacity import Capacity
from privray.runtime.errors import InputError
from privray.runtime.placement import size_pools
from privray.synthesis import pools


def candidates(*texts):
    """One that ends in … was cut off."""
    return [Candidate(text.removesuffix("…"), not text.endswith("…")) for text in texts]


@pytest.mark.parametrize(
    ("texts", "drop_cut_off", "expected"),
    [
        (("", " \n", "a"), False, pools.EMPTY),
        (("a", " a ", "a…"), False, pools.IDENTICAL),
        (("a", "b", "a", "", "c d…"), False, candidates("a", "b")),
        (("a", "One. Two:\n1. Thr…"), False, candidates("a", "One.…")),
        (("Yes. No…", "Yes. Maybe…"), False, candidates("Yes.…", "Yes. Maybe…")),
        (("a", "b…"), True, pools.CUT_OFF),
        (("a\ud83d", "b"), False, candidates("a", "b")),
    ],
)
def test_which_candidates_are_used(texts, drop_cut_off, expected):
    assert pools.usable(candidates(*texts), drop_cut_off) == expected


@given(st.lists(st.builds(Candidate, st.text("a. ", max_size=5), st.booleans()), max_size=5), st.booleans())
def test_usable_candidates_differ_and_have_text(given_ones, drop_cut_off):
    found = pools.usable(given_ones, drop_cut_off)
    assert isinstance(found, str) or len({text for text, _ in found if text.strip()}) == len(found) > 1


def test_each_prompt_gets_the_best_and_worst_under_one_clusters_reward(tiny_encoder):
    """One cluster likes length and another dislikes it; a third has no weight."""
    vectors = np.zeros((3, 33))
    vectors[:, -1] = 1, -1, 0
    model = LinearScorer(
        Rewards(vectors, np.array([0.75, 0.25, 0]), Features(False, 1)), Describers.find(str(tiny_encoder), None), 0
    )
    prompts = [(("user", str(number)),) for number in range(402)]
    generated = [None, candidates("ab", "cd"), *[candidates("mid", "longest", "s")] * 400]
    too_long, alike, *pairs = pools.make_pairs(model, prompts, generated, False)
    assert (too_long, alike) == (pools.TOO_LONG, pools.NO_GAP)
    assert {(pair.cluster, pair.chosen, pair.rejected) for pair in pairs} == {(0, "longest", "s"), (1, "s", "longest")}
    assert np.mean([pair.cluster for pair in pairs]) == pytest.approx(0.25, abs=0.06)
    assert pairs[0].gap == pytest.approx(np.log(8 / 2))


def test_a_long_prompt_does_not_push_the_response_out_of_the_encoders_window(tiny_encoder):
    encoder, long = Encoder(Describers.find(str(tiny_encoder), None), Features(True, 0)), "字 " * 5000
    prompts = [(("user", long + ending),) for ending in ("why", "why", "how")]
    same, other_response, other_prompt = encoder.responses(prompts, ["yes", "no", "yes"])
    assert min(np.linalg.norm(same - other_response), np.linalg.norm(same - other_prompt)) > 0.01


def test_pools_are_sized_to_what_the_cluster_has():
    cluster = Capacity([({"CPU": 4}, 1), ({"CPU": 16, "GPU": 4}, 3)])
    generators, scorers = size_pools(cluster, "vllm", 1, None, 2)
    assert (generators.most, generators.gpus, scorers.gpus) == (6, 2, 0)
    generators, scorers = size_pools(cluster, "vllm", 1, 5, 2)
    assert (generators.most, scorers.most, scorers.gpus) == (5, 2, 1)
    for least, tensor_parallel in ((7, 2), (1, 8)):
        with pytest.raises(InputError, match="Ray has 12, 4 to a node"):
            size_pools(cluster, "vllm", least, None, tensor_parallel)


def test_under_an_autoscaler_the_pools_may_ask_for_more_than_there_is():
    cluster = Capacity([({"CPU": 16, "GPU": 4}, 1)], can_grow=True)
    assert size_pools(cluster, "vllm", 1, None, 2)[0].most == 2
    generators, _ = size_pools(cluster, "vllm", 3, 9, 2)
    assert (generators.least, generators.most, generators.gpus) == (3, 9, 2)
    generators, _ = size_pools(Capacity([({"CPU": 8}, 1)], can_grow=True), "transformers", 1, 3, 1)
    assert (generators.most, generators.threads) == (3, 8)


@given(st.integers(1, 64), st.integers(1, 5), st.integers(1, 9), st.sampled_from(["vllm", "transformers", "url"]))
def test_on_cpus_the_fullest_pool_of_generators_leaves_room_for_a_scorer(cores, nodes, most, engine):
    generators, scorers = size_pools(Capacity([({"CPU": cores}, nodes)]), engine, most, most, 1)
    assert generators.cpus <= cores and most * generators.cpus + scorers.cpus <= cores * nodes


def test_a_large_reward_model_scores_on_a_gpu_or_else_only_once():
    generators, scorers = size_pools(Capacity([({"CPU": 64, "GPU": 8}, 1)]), "vllm", 1, None, 1, 6 << 30)
    assert (generators.most, scorers.most, scorers.gpus) == (7, 1, 1)
    generators, scorers = size_pools(Capacity([({"CPU": 64, "GPU": 1}, 1)]), "vllm", 1, None, 1, 6 << 30)
    assert (generators.most, scorers.most, scorers.gpus, scorers.threads) == (1, 1, 0, 32)
