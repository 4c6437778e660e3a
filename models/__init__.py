"""Pixels in, verdict out. Knows nothing of HTTP, BentoML or Redis."""
