"""What a scheduler reports of itself: metrics, spans and a log line for each request."""
