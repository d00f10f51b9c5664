"""What a user could run in place of fastdt, each set up to be as fast as it can be."""
