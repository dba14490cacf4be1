"""The pages that explain a release or a run."""
