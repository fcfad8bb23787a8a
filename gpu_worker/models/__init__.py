"""One file for each model family. Each only wires layers together."""
