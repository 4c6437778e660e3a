"""The paper's two models, the SP-VAE and the SVDD. They work on any encoder."""
