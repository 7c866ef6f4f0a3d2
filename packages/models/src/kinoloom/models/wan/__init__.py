"""The Wan video diffusion transformer ("Wan: Open and Advanced Large-Scale Video Generative Models").

Parameters have the names and shapes of the official checkpoints.
"""
