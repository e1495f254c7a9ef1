"""The paper's generator, toy SAEs trained on it, and exact coding under a price."""
