"""What all kernels share: tensor groups, the card's features and launching."""
