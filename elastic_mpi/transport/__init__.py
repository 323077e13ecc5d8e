"""How processes find and trust each other: the scheduler file, keys and the control plane."""
