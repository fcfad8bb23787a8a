"""Images: their pixels, the vision encoders that read them, and their rotary positions."""
