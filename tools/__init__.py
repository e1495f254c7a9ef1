"""For maintainers and the Makefile. None of this is in the wheel."""
