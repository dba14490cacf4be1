"""`--resume`: go on with the options that a run began with."""

from contextlib import suppress
from pathlib import Path

from privray.data.sources import absolute
from privray.privacy.receipt import has_receipt, read_receipt
from privray.runtime.errors import InputError
from privray.workflows.options import AlignOptions, flag
from privray.workflows.specs import CONFIG, private_paths, read_spec

# These change how fast a run goes, not what it computes, so a resumed run may change them.
_FREE_ON_RESUME = (
    "workers",
    "row_tokens",
    "activation_checkpointing",
    "checkpoint_every",
    "ledger",
    "resume",
)


def _is_run(out: Path) -> bool:
    return has_receipt(out) and (out / CONFIG).exists() and read_spec(out / CONFIG)[0] == "align"


def is_unfinished_run(out: Path) -> bool:
    return _is_run(out) and read_receipt(out).base_model is None


def saved_options(options: AlignOptions, out: Path) -> AlignOptions:
    """The options that the run in `out` began with. Any given now must agree with them."""
    if not _is_run(out):
        raise InputError(f"--out {out} holds no run to resume")
    values = read_spec(out / CONFIG)[1]
    now = [absolute(location) for location in options.data]
    values["data"], began_with = now, values["data"]
    # On a machine without the owner's folder the paths cannot be compared. The pairs are in `out` anyway.
    with suppress(InputError):
        values["data"] = private_paths(began_with)
    saved = AlignOptions.parse(**values)
    if saved.data != now:
        raise InputError(f"the run in {out} began with other data; --resume goes on with the same")
    local = Path(options.model).expanduser().resolve()
    same_model = saved.model in (options.model, str(local), str(local / "model"))
    if saved.method == "dp-sgd" and (options.batch_size or 0) > (saved.batch_size or 0):
        # A batch larger than the data was cut down to it.
        is_whole = read_receipt(out).parameters["sampling_rate"] == 1
        options = options.model_copy(update={"batch_size": saved.batch_size}) if is_whole else options
    for name in sorted(options.model_fields_set - {*_FREE_ON_RESUME, "data", "out", "revision"}):
        if not (same_model if name == "model" else getattr(options, name) == getattr(saved, name)):
            raise InputError(
                f"the run in {out} began with {flag(name)} {getattr(saved, name)}; --resume cannot change it"
            )
    changes = {name: getattr(options, name) for name in _FREE_ON_RESUME if name in options.model_fields_set}
    return saved.model_copy(update={"workers": None} | changes)
