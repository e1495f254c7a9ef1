"""The paper's generator, exact coding on it, and read-outs of toy dictionaries."""
