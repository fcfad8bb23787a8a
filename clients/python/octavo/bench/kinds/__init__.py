"""Each generating kind of model, at a real shape, against transformers' `generate`."""
