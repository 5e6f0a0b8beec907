"""Small helpers that know nothing of continual learning."""
