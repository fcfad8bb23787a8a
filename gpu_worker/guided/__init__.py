"""Guided decoding: from a request's guide to the tokens that each step may pick. Host only."""
