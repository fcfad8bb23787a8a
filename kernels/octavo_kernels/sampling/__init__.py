"""Token masks, top-k and top-p thresholds, and sampling."""
