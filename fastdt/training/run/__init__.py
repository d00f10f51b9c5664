"""What every method's run has: its settings, folder, loop, metrics and processes."""
