"""Finds what would stop or spoil a run: `episode` looks at one episode, and `whole` at how they compare."""
