"""Loading, tokenising, packing and log-probabilities."""
