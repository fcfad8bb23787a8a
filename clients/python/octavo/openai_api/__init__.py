"""The parts of OpenAI's HTTP API that the gateway shares with its clients."""
