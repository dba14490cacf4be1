"""Objectives, the loop, sharding and checkpoints."""
