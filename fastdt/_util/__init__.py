"""Small helpers that know nothing of policies."""
