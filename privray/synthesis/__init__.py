"""Generate candidates for public prompts and score them. Nothing here sees a secret."""
