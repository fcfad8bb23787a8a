"""Images: their pixels, the towers that read them, and their rotary positions."""
