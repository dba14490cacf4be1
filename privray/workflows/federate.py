"""`privray federate`: align one model on data that stays in its silos."""

from privray.workflows import federate_coordinator, federate_silo
from privray.workflows.datasets import taking_datasets

__all__ = ["coordinator", "silo"]

coordinator = federate_coordinator.coordinator
silo = taking_datasets(federate_silo.silo)
