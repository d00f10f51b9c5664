"""Judging trained policies: on logged episodes, and against each other."""
