"""The planner. It deals in integers and lists, and does no I/O."""
