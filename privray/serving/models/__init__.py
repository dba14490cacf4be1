"""The models' application: OpenAI's routes, and the replicas behind them."""
