"""The command line: thin commands over one settings object and one start-up path."""
