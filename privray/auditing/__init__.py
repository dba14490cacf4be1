"""Attacks on what was trained or released, and estimates of ε from them."""
