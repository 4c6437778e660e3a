"""Unsupervised segmentation of tissue into regions."""
