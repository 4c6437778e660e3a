"""The manifold paper's own networks, trained on pixels."""
