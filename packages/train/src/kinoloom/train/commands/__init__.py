"""One module per command of `train`, each with `add_arguments(parser)` and `run(arguments)`."""
