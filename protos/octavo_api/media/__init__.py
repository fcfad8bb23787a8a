"""What both ends must agree on about images and speech."""
