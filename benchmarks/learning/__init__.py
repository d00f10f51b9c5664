"""Small tasks, each learned from scratch: `python -m benchmarks.learning NAME --seed S`."""
