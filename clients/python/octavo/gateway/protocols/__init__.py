"""OpenAI's endpoints: their requests and replies."""
