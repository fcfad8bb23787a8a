"""What every service needs to run: its process, logs, traces, retries and resource limits."""
