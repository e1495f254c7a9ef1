"""Measurements on activations and dictionaries: arrays in, tables out."""
