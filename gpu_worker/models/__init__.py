"""Each model family has one file here, which only wires layers together."""
