"""What each kind of model keeps, checks and prepares around its forward pass."""
