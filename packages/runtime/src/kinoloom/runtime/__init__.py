"""What the commands `episodes` and `train` share: errors, messages, signals, plugins, files and text."""
