"""How well a model agrees with votes."""
