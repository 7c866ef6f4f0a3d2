"""A video for each row of a table of prompts."""
