"""`privray inspect`: show the owner how their data reads. It keeps nothing and spends nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from privray.artifacts.releases import find_release
from privray.data import inspection
from privray.data.pairs import Vote
from privray.runtime.home import scratch
from privray.workflows.inputs import PrivateData
from privray.workflows.options import InspectOptions


def run(options: InspectOptions) -> dict[str, Any]:
    release = find_release(options.data)
    source = PrivateData.open([str(release.pairs)] if release else options.data, options)
    with scratch() as temporary:
        pairs = source.read(temporary)
        exposure = inspection.exposure(pairs)
    index = pairs.snapshot.index[pairs.kept]
    reasons = pairs.left_out
    return {
        "shape": source.reader.name,
        "feedback": "thumbs" if pairs.snapshot.is_thumbs else "pairs",
        "thumbs_up": int((index["vote"] == Vote.UP).sum()) if pairs.snapshot.is_thumbs else None,
        "files": [file.uri for file in source.files],
        "pairs": len(pairs),
        "ties": int((index["vote"] == Vote.TIE).sum()),
        "annotators": len(pairs.votes_by_person()) or None,
        "annotator_column": source.reader.annotator_column,
        "id_column": source.reader.id_column,
        "skipped": sum(reasons.values()),
        "skipped_reasons": reasons,
        "skipped_rows": pairs.snapshot.skipped_rows[:100],
        "unused_columns": source.reader.unused(pairs.snapshot.columns),
        "characters": inspection.lengths(pairs),
        **exposure,
        **inspection.repeats(pairs),
        "samples": inspection.samples(source.files, source.reader, options.samples),
        "as_the_model_sees_it": _tokens(source, pairs.snapshot.role_orders, options) if options.model else None,
    }


def _tokens(source: PrivateData, layouts: set[tuple[str, ...]], options: InspectOptions) -> dict[str, Any]:
    """The first example's prompt, and each response as runs of text that are scored or only read."""
    from privray.models.source import find_model
    from privray.models.tokenizing import PairEncoder, load_tokenizer

    tokenizer = load_tokenizer(replace(find_model(str(options.model)), chat_template=options.chat_template))
    encoder = PairEncoder(tokenizer, options.max_length)
    encoder.require_roles(layouts)
    comparison, vote = next(inspection.examples(source.files, source.reader))
    pair = encoder.encode(comparison)
    shown = {"prompt": [{"text": tokenizer.decode(pair.prompt), "tokens": len(pair.prompt), "scored": False}]}
    for name, side in inspection.by_vote(comparison, vote).items():
        runs = np.split(pair.responses[side], np.flatnonzero(np.diff(pair.masks[side])) + 1)
        shown[name] = [
            {"text": tokenizer.decode(run), "tokens": len(run), "scored": n % 2 == 0} for n, run in enumerate(runs)
        ]
    return shown
