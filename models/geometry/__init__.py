"""Spaces of constant curvature k: the Poincaré ball (k < 0), flat space, the projected sphere."""
