"""Whole slides and tissue segmentation. For research, not for diagnosis."""
