"""Runs a detector on one kind of device. One file holds one runner."""
