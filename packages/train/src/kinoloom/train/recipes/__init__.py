"""What can be trained. `base` has the interface, and `config.registry` the names."""
