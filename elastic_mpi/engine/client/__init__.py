"""In the user's process: the cluster object and its clients."""
