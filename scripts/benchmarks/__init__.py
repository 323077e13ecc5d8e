"""The experiments behind scripts/benchmark and scripts/scale. All traffic is on loopback."""
