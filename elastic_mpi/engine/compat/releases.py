"""The releases of `distributed` that the tests run on. scripts/make-env reads these two lines."""

OLDEST = "2025.9.1"
NEWEST = "2026.11.0"
