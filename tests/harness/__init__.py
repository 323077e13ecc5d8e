"""Real processes for the tests."""
