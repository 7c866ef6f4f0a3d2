"""The compact policy that needs no pretrained weights."""
