"""Using a trained policy: loading it, rolling it out, and serving it."""
