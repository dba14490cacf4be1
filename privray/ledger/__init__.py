"""Accounts and charges."""
