"""Instruction, and usually an image, to video, with a Wan transformer."""
