"""OpenAI's Responses API: its requests, its answers, and the routes of stored responses."""
