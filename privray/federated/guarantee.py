"""The guarantee of a model that several silos trained."""

from privray.privacy.guarantee import Guarantee, Unit


def weakest(silos: list[Guarantee]) -> Guarantee:
    """What holds for something that is in one silo only, whichever that is."""
    for unit in (silos[0].unit, Unit.ANNOTATOR_VOTES, Unit.VOTE):
        converted = [own for silo in silos if (own := silo.as_unit(unit))]
        if len(converted) == len(silos):
            return Guarantee(unit, max(own.epsilon for own in converted), max(own.delta for own in converted))
    return Guarantee(Unit.NONE)
