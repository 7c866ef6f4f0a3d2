"""From a config's datasets to samples in a model's units."""
