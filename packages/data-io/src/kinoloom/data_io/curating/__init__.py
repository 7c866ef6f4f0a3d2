"""Proposes which episodes to drop or trim, and why.

`movement` judges the numbers and `cameras` the pictures, `takes` both for one episode, `proposals` what only
the whole dataset tells, and `writing` makes an edit list of that.
"""

from .proposals import Curation, Proposal, curate, glance, propose

__all__ = ["Curation", "Proposal", "curate", "glance", "propose"]
