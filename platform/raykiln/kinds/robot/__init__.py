"""Kinds for robots."""
