"""Units, guarantees, secure randomness and receipts."""
