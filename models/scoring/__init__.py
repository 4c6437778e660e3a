"""From a frame to its anomaly maps, and from those to a score and a mask."""
