"""From a step message to kernel launches, and back to a result."""
