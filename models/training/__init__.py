"""Fitting a model to good images, and correcting it with lessons."""
