"""What every HTTP request passes through: keys, limits and metrics."""
