"""What the gateway and the scheduler's metrics port share as HTTP servers."""
