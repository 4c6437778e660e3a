"""Whole networks: tiles in, anomaly maps and embeddings out."""
