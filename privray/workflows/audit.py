"""`privray audit`: measure what still leaks. The findings are for the data's owner, and nothing is charged."""

from privray.workflows.audit_instances import instances
from privray.workflows.audit_membership import membership
from privray.workflows.audit_votes import votes

__all__ = ["instances", "membership", "votes"]
