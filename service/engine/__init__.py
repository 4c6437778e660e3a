"""Inspects frames with the loaded models. It knows nothing of HTTP or BentoML."""
