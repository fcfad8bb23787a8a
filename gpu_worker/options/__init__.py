"""What a sequence can ask for beyond plain sampling. A step with no such row runs none of it."""
