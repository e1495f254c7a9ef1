"""Sparse dictionaries: loaded, trained or built as controls, behind one type."""
