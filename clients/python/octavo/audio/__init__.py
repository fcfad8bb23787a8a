"""From audio files to Whisper's requests, for the clients and the gateway alike."""
