"""The files of a stored model, and how older formats are read."""
