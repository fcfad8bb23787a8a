"""What a Whisper worker and its clients agree on, beside EncoderConfig.audio_settings."""

# This logits processor makes Whisper write a timestamp before and after each segment.
TIMESTAMP_PROCESSOR = "whisper_timestamps"
