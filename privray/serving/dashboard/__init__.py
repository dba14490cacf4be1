"""The dashboard: pages over the ledger and the served models."""
