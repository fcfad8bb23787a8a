"""Carries requests to the schedulers, and resumes them on another when one is lost."""
