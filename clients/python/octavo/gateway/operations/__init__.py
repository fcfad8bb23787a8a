"""What the protocols share: reading a body, running its requests and sending the answer."""
