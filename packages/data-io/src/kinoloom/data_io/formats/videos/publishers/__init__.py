"""Video datasets in the layouts that their publishers give out."""
