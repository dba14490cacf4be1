"""Errors, storage, and starting or joining Ray."""
