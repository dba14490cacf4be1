"""Two Ray Serve applications: the models, and the budget service with its dashboard."""
