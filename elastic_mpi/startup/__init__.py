"""The one start-up path that the commands and the Python interface share."""
