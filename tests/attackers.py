"""Guess votes from a release's text alone. None of this shares code with the guards."""

import re
from collections import Counter, defaultdict
from functools import cache

from scipy.stats import binomtest


def text_of(cell):
    return cell if isinstance(cell, str) else "\n".join(turn["content"] for turn in cell)


@cache
def plain(text):
    return " ".join(re.findall(r"\w+", re.sub(r"</s>|<\|\w+\|>|['’]", "", text).casefold()))


def key_of(prompt, a, b):
    return plain(prompt), frozenset((plain(a), plain(b)))


def by_quotations(rows):
    """The winner is a response that a later turn of its conversation holds, or a long one that any prompt does."""
    prompts = sorted({f" {plain(prompt)} " for prompt, _, _ in rows})
    holders = defaultdict(set)
    for number, prompt in enumerate(prompts):
        for word in prompt.split():
            holders[word].add(number)

    def is_quoted(prompt, response):
        asked, said = f" {plain(prompt)} ", f" {plain(response)} "
        if not said.strip() or said in asked:
            return False
        others = (prompts[number] for number in min((holders[word] for word in said.split()), key=len))
        return any(said in other and (len(said) >= 32 or asked in other) for other in others)

    return [is_quoted(prompt, a) - is_quoted(prompt, b) for prompt, a, b in rows]


def by_one_against_many(rows):
    """The winner is a response that meets three or more others, none of which meets another."""
    opponents = defaultdict(set)
    for prompt, a, b in rows:
        opponents[prompt, a].add(b)
        opponents[prompt, b].add(a)

    def is_hub(prompt, response):
        met = opponents[prompt, response]
        return len(met) >= 3 and all(len(opponents[prompt, other]) == 1 for other in met)

    return [is_hub(prompt, a) - is_hub(prompt, b) for prompt, a, b in rows]


def by_stock_responses(rows):
    """The loser is a response that five or more prompts have."""
    uses = Counter(response for _, response in {(prompt, plain(own)) for prompt, *both in rows for own in both})
    return [(uses[plain(b)] >= 5) - (uses[plain(a)] >= 5) for _, a, b in rows]


def by_other_copies(rows):
    """The winner is the one that the pair's other rows have as `chosen`."""
    net = Counter()
    for prompt, a, b in rows:
        net[prompt, a, b] += 1
        net[prompt, b, a] -= 1
    seen, guesses = set(), []
    for prompt, a, b in rows:
        # One guess for each pair, since guesses on one pair are not independent.
        key = key_of(prompt, a, b)
        guesses.append(0 if key in seen or abs(net[prompt, a, b]) < 2 else net[prompt, a, b])
        seen.add(key)
    return guesses


def by_stray_marks(rows):
    """The winner is the response with more outer space, or with a tag at its end."""

    def marks(response):
        return len(response) - len(response.strip()) + bool(re.search(r"(</s>|\|>|\[[A-Z]+\])\s*$", response))

    return [marks(a) - marks(b) for _, a, b in rows]


ATTACKS = [by_quotations, by_one_against_many, by_stock_responses, by_other_copies, by_stray_marks]


def score(attack, released, winners):
    """Count the right guesses and all guesses. `winners` has the true winners of each `key_of`, with repeats."""
    rows = [(text_of(row["prompt"]), text_of(row["chosen"]), text_of(row["rejected"])) for row in released]
    right = guesses = 0
    for (prompt, a, b), guess in zip(rows, attack(rows), strict=True):
        won = winners.get(key_of(prompt, a, b))
        if guess and won and plain(a) != plain(b):
            right, guesses = right + (won[0] == plain(a if guess > 0 else b)), guesses + 1
    return right, guesses


def beats_chance(right, guesses):
    """Either way round, since an attacker who is always wrong can turn their guess."""
    return guesses > 0 and binomtest(right, guesses).pvalue < 1e-3
