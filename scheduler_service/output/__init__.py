"""Turns a request's tokens into responses: detokenising, stop conditions and beam search."""
