"""`privray.rewards`: private rewards as a function, for online RL and best-of-n."""

import getpass
from collections.abc import Sequence
from os import PathLike
from typing import Any

from privray.artifacts.erasure import require_nobody_forgotten
from privray.artifacts.lineage import vouched_receipt
from privray.artifacts.publishing import signer_after
from privray.artifacts.rewards import PaidRewards, open_rewards
from privray.data.conversations import prompt_turns
from privray.data.messages import messages
from privray.data.pairs import RowError, SkipRow
from privray.data.turns import as_chat, map_text, pack_chat
from privray.models.source import find_model
from privray.runtime.errors import InputError


class RewardFunction:
    """In the form of TRL's `reward_funcs`. Prompts and completions are strings or messages, which are read whole."""

    # TRL names the reward's metrics by this.
    __name__ = "privray"

    def __init__(self, paid: PaidRewards, seed: int) -> None:
        self._folder, self._receipt, self._scorer = paid.folder, paid.receipt, paid.scorer(seed)()

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise InputError("give a list of prompts, and a list with one completion for each")
        try:
            asked = [
                tuple((role, map_text(text, str.strip)) for role, text in prompt_turns(p, "prompt")) for p in prompts
            ]
            said = [c if isinstance(c, str) else pack_chat(as_chat(messages(c, "completion"))) for c in completions]
        except (RowError, SkipRow, IndexError):
            raise InputError("a prompt or a completion is neither text nor messages of text") from None
        return self._scorer.scores(asked, said)[0].tolist()

    def best_of(self, prompt: Any, completions: Sequence[Any]) -> Any:
        """The one of `completions` that has the highest reward. Of equals, it is the first."""
        if isinstance(completions, str) or not len(completions):
            raise InputError("give a list of one or more completions")
        scores = self([prompt] * len(completions), completions)
        return completions[scores.index(max(scores))]

    def write_receipt(
        self, folder: str | PathLike[str], *, model: str | PathLike[str], ledger: str | PathLike[str] | None = None
    ) -> None:
        """Seal a policy that was trained from `model` on these rewards and public prompts, and on nothing else."""
        trained, location = find_model(str(folder)), str(ledger) if ledger else None
        receipt = vouched_receipt(self._receipt, trained.base, find_model(str(model)), getpass.getuser(), location)
        receipt.seal(trained.place, sign=signer_after(self._folder, location, trained.place))


def rewards(
    release: str | PathLike[str], *, encoder: str | PathLike[str] | None = None, seed: int = 0
) -> RewardFunction:
    """The rewards in a central release, or in what `synth` or `fit-reward` wrote.

    Calling them costs no privacy. For linear rewards, `encoder` says where the encoder is now, if it has moved,
    and `seed` fixes the cluster that a prompt draws.
    """
    paid = open_rewards(str(release), str(encoder) if encoder else None)
    require_nobody_forgotten(release, [paid.receipt], None)
    return RewardFunction(paid, seed)
