"""Alignment on data that cannot be pooled: a coordinator, its silos, and the secure sum between them."""
