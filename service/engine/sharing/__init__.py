"""Lets many workers fill the batches of one device.

One Python process cannot receive and decode as many frames as a GPU can inspect. So each worker
does that on its own core, and sends only tiles to the device's batch server.
"""
