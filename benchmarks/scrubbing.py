"""`privray scrub`: precision and recall on details planted in real text, and its speed at two sizes.

The details come from Faker, which shares nothing with the detector. A find counts if it overlaps a planted detail.
The text has names of its own, so a find elsewhere is not always wrong, and the precision is a floor.
"""

import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from faker import Faker

from benchmarks import common
from privray.data.pii import Detector

_SAYINGS = {
    "NAME": ["My name is {}.", "I talked to {} about it.", "Thanks, {}"],
    "EMAIL": ["Write to {}.", "({})"],
    "PHONE": ["Call me on {}.", "It is {} after six."],
    "CARD": ["My card is {}.", "They charged {} twice."],
    "ACCOUNT": ["My account number is {}.", "Send it to {}."],
    "ADDRESS": ["I live at {}.", "Ship it to {}"],
    "SECRET": ["My password is {}", "Use {} to sign in."],
}


def planted(texts: list[str]) -> list[tuple[str, int, int, str]]:
    fake, rng, made = Faker("en_US"), random.Random(0), []
    fake.seed_instance(0)
    makers = {
        "NAME": [fake.name],
        "EMAIL": [fake.email],
        "PHONE": [fake.phone_number],
        "CARD": [fake.credit_card_number],
        "ACCOUNT": [fake.iban, fake.ssn, fake.aba],
        "ADDRESS": [lambda: fake.address().replace("\n", ", ")],
        "SECRET": [fake.password, lambda: f"sk-{fake.sha1()}", lambda: f"ghp_{fake.password(36, special_chars=False)}"],
    }
    for text, kind in zip(texts, list(makers) * len(texts), strict=False):
        detail, (before, after) = rng.choice(makers[kind])(), rng.choice(_SAYINGS[kind]).split("{}")
        start = len(opening := f"{text.strip()} {before}")
        made.append((opening + detail + after, start, start + len(detail), kind))
    return made


def accuracy(texts: list[str]) -> list[dict[str, Any]]:
    detector, counts = Detector("en_core_web_sm"), Counter()
    for text, start, end, kind in planted(texts):
        spans = detector.spans(text)
        covered = sum(max(0, min(end, b) - max(start, a)) for a, b, _ in spans)
        for key in (kind, "all"):
            counts.update({(key, "planted"): 1, (key, "found"): covered > 0, (key, "whole"): covered == end - start})
        for a, b, found in spans:
            for key in (found, "all"):
                counts.update({(key, "finds"): 1, (key, "right"): a < end and start < b})
    shares = {"recall": ("found", "planted"), "removed whole": ("whole", "planted"), "precision": ("right", "finds")}
    return [
        {"kind": kind} | {name: f"{counts[kind, a] / counts[kind, b]:.0%}" for name, (a, b) in shares.items()}
        for kind in (*_SAYINGS, "all")
    ]


def speed(texts: list[str], count: int) -> dict[str, Any]:
    """A number in each text makes it new, so that the detector's cache does not help."""
    rng = random.Random(count)
    rows = ({side: f"{n}. {rng.choice(texts)}" for side in ("prompt", "chosen", "rejected")} for n in range(count))
    with tempfile.TemporaryDirectory() as name:
        data = common.write_jsonl(Path(name, "pairs.jsonl"), rows)
        found = common.measure(Path(name, "home"), "scrub", data, "--out", Path(name, "clean.jsonl"))
    figures = {"seconds": round(found["seconds"], 1), "rows a second": round(count / found["seconds"], 1)}
    return {"rows": count, **figures, "peak GiB": round(found["peak_memory_bytes"] / 2**30, 2)}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--details", type=int, default=1400)
    parser.add_argument("--rows", type=int, nargs="*", default=[820, 8200])
    options = parser.parse_args()
    texts = sorted({text for pair, _ in common.real_pairs("hh_*") for text in pair[1:3] if 40 < len(text) < 300})
    common.report(found := accuracy(random.Random(0).sample(texts, options.details)), found, None)
    if options.rows:
        common.report(timed := [speed(texts, count) for count in options.rows], found + timed, options.json)


if __name__ == "__main__":
    main()
