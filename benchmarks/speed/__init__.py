"""The speed targets on the CPU: `make bench`."""
