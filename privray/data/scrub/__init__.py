"""Replace personal details in text, and find rows that are nearly the same."""
