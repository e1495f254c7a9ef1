"""The `hipace` command: thin wiring over the rest of the package."""
