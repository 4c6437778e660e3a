"""Pretrained networks that turn pixels into patch features. One file holds one backbone."""
