"""Reads image files and mask files, and cuts frames into tiles."""
