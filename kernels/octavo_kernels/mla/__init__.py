"""Multi-head latent attention (MLA) and its sparse indexer."""
