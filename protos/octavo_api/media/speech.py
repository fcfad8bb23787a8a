"""What a Whisper worker and its clients agree on, beside EncoderConfig.audio_settings."""

# The logits processor that makes Whisper write a time before and after each segment.
TIMESTAMP_PROCESSOR = "whisper_timestamps"
