"""Image files to pixels, and mask files to what they mark."""
