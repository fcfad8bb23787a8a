"""Every setting, and how flags, variables and files give it a value."""
