"""`train preview`: what a run will be fed, as a page."""
