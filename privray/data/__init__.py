"""Readers, the pair schema and inspection."""
