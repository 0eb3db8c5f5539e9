"""Whole models, as users run them."""
