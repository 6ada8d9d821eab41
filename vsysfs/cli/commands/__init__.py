"""One module for each command or pair of commands. Each has `register(app)` and imports its work lazily."""
