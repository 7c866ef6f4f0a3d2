"""Rows that show the same frames are one episode, and their captions are its wordings."""

from dataclasses import replace

import numpy as np

from .listing import VideoListing

_SHOWN = ("video", "start", "end", "timed", "fps", "split", "crop")


def join_wordings(listing: VideoListing) -> VideoListing:
    """The listing with only the first row of each episode among its `rows`."""
    rows = listing.rows
    starts = rows["video"] * 2.0**32 + rows["start"]
    ordered = np.sort(starts)
    if not len(shared := ordered[1:][ordered[1:] == ordered[:-1]]):
        return listing
    suspects = np.flatnonzero(np.isin(starts, shared))
    shown = np.column_stack([np.nan_to_num(rows[name][suspects].astype(float)) for name in _SHOWN])
    _, firsts, groups = np.unique(shown, axis=0, return_index=True, return_inverse=True)
    leaders = suspects[firsts][groups.reshape(-1)]
    further, leaders = suspects[leaders != suspects], leaders[leaders != suspects]
    if not len(further):
        return listing
    kept = np.ones(len(rows), bool)
    kept[further] = False
    order = np.argsort(leaders, kind="stable")
    note = f"captions that are further wordings of an episode: {len(further)}"
    return replace(
        listing.where(kept, note), further=rows[further[order]], owners=(kept.cumsum() - 1)[leaders[order]]
    )
