"""One module per subcommand of `episodes`, each with `add_arguments(parser)` and `run(arguments)`."""
