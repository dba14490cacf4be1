"""How good a model is: agreement with votes, win rate, drift and bias."""
