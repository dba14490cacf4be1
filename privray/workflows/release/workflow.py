"""`privray release`: randomize private votes, extend a release, or derive a smaller ε from one."""

from pathlib import Path
from typing import Any

from privray.artifacts.charging import writing
from privray.artifacts.publishing import signer_after
from privray.artifacts.releases import Release, SyntheticSet, summary
from privray.artifacts.vote_index import open_index
from privray.data.files.sources import absolute
from privray.ledger.opening import open_ledger
from privray.mechanisms.votes.randomized_response import MECHANISM
from privray.methods.rules import Workspace
from privray.privacy.coins import Coins
from privray.privacy.receipt import Receipt, read_receipt
from privray.privacy.risk import as_outcome, hopeless_because
from privray.runtime.console import say
from privray.runtime.errors import ChoiceError, InputError
from privray.runtime.home import scratch
from privray.runtime.locations import locate
from privray.runtime.storage import is_occupied, output_path, require_free
from privray.workflows.inputs import PrivateData, open_input
from privray.workflows.release.copying import publish_again
from privray.workflows.release.editions import Editions
from privray.workflows.release.extending import extend_named_release
from privray.workflows.release.options import ReleaseOptions
from privray.workflows.release.paying import next_edition, open_payer, preparing
from privray.workflows.resuming import merged, read_saved, was_written_by


def run(options: ReleaseOptions, coins: Coins | None = None) -> dict[str, Any]:
    """`coins` is for tests. Left out, the key comes from the operating system."""
    out = output_path(options.out)
    with writing(out) as state, scratch() as temporary:
        if options.resume and is_occupied(out):
            _require_same_release(options, out)
            say(f"The release in {out} is finished already.")
            return _result(out, read_receipt(out))
        require_free(out)
        workspace = Workspace(out, state, temporary, options.ledger, coins)
        if options.extend:
            earlier = Release.open(locate(options.extend))
            extend = _extend_sum if earlier.receipt.facts.editions > 1 else extend_named_release
            return _result(out, extend(earlier, options, workspace))
        source = open_input(options)
        if isinstance(source, SyntheticSet):
            raise InputError(f"{source.folder} holds synthetic pairs, which may be shared as they are")
        if isinstance(source, Release):
            if options.already_randomized:
                raise InputError(f"--already-randomized is for a collector's file, but {source.folder} is a release")
            receipt = publish_again(source, options, out, coins)
        else:
            with preparing(source, open_payer(source.options, workspace), workspace) as prepared:
                receipt = prepared.publish(source.options)
    return _result(out, receipt)


def _extend_sum(earlier: Release, options: ReleaseOptions, workspace: Workspace) -> Receipt:
    """Carry out `--extend` on a charge for several editions. Whatever is not given is as it was for the first."""
    paid, ledger = earlier.receipt, open_ledger(options.ledger, create=False)
    if options.already_randomized or ("method" in options.model_fields_set and options.method != paid.mechanism):
        raise InputError(f"{earlier.folder} was made by --method {paid.mechanism}, which an edition cannot change")
    with open_index(paid, ledger, earlier) as index:
        read_before = {
            name: value for name, value in vars(index.settings).items() if name in type(options).model_fields
        }
        usual = read_before | {"protect": "person" if paid.facts.by_annotator else "row"}
        given = options.model_dump(include=set(options.given(*usual)))
        data = open_input(ReleaseOptions.parse(**options.model_dump() | usual | given | {"method": paid.mechanism}))
        if not isinstance(data, PrivateData):
            raise InputError(f"--extend takes a new export of the private data, but {data.folder} is a release")
        editions = Editions(index, ledger, workspace, signer_after(earlier.folder, options.ledger, workspace.out))
        snapshot = data.snapshot_without_forgotten(ledger, paid.account, workspace.scratch)
        try:
            prepared = next_edition(data, snapshot, editions)
        except InputError as error:
            if isinstance(error, ChoiceError):
                raise
            cure = "for a new release, leave out --extend, and add --fresh-coins"
            raise InputError(f"{earlier.folder} cannot be extended: {error}; {cure}") from None
        return prepared.publish(data.options)


def _result(out: Path, receipt: Receipt) -> dict[str, Any]:
    # Flipped votes are of use however few they are, since later ones can be added for free.
    return summary(out, receipt) | as_outcome(hopeless_because(receipt) if receipt.mechanism != MECHANISM else None)


def _require_same_release(options: ReleaseOptions, out: Path) -> None:
    if not was_written_by("release", out):
        raise InputError(f"--out {out} holds something other than a release; name a new or empty folder")
    saved = read_saved(options, out)
    merged(options, saved, out, {"extend"} if options.extend and absolute(options.extend) == saved.extend else set())
