"""`privray audit`: measure what still leaks. The findings are for the data's owner, and nothing is charged."""

from privray.workflows import audit_instances, audit_membership, audit_votes
from privray.workflows.datasets import taking_datasets

__all__ = ["instances", "membership", "votes"]

instances = taking_datasets(audit_instances.instances)
membership = taking_datasets(audit_membership.membership)
votes = taking_datasets(audit_votes.votes)
