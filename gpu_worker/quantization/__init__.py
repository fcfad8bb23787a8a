"""Linear layers that compute on quantised weights, and the checkpoints that hold them."""
