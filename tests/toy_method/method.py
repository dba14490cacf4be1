from privray.mechanisms.toy import ToyPlan, second_won

from privray.artifacts.publishing import Draft
from privray.data.pair_files import PAIRS, write_pairs
from privray.methods.rules import Rules
from privray.privacy.accounting import Gaussian, calibrate
from privray.privacy.facts import Facts


class Toy(Rules[ToyPlan]):
    def cost(self, settings, count=None):
        return ToyPlan(settings.epsilon, 1e-5, 0).guarantee

    def plan(self, settings, pairs):
        return ToyPlan(settings.epsilon, 1e-5, calibrate(lambda own: [Gaussian(own)], settings.epsilon, 1e-5))

    def plan_of(self, receipt):
        return receipt.plan(ToyPlan)

    def draft(self, plan, settings, source, workspace):
        def write(payment):
            votes = second_won(source.pairs.snapshot.index["vote"], plan, payment.coins)
            write_pairs(source.pairs, votes, payment.stage / PAIRS, None)
            return Facts(pairs=len(source.pairs)), ["The text."]

        return Draft(write)
