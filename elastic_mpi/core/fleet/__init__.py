"""Which jobs the fleet submits, drains and cancels."""
