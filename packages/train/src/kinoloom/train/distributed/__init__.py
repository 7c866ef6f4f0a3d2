"""Starting the ranks of a run, and spreading a model over them."""
