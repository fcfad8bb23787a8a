"""The scheduler: it takes requests, decides every step, and never imports torch."""
