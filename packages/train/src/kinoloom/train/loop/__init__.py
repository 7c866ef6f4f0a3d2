"""The training loop. It knows no recipe, and a recipe knows nothing of it."""
