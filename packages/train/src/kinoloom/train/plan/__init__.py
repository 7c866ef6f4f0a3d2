"""`train plan`: what a run would take of a cluster, worked out before anything is allocated."""
