"""Finite models: their uncertainty sets, and the iterations that solve them."""
