"""Image and instruction to video, with a Wan transformer."""
