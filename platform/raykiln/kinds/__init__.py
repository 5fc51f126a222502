"""The built-in kinds, one folder for each family. The names here are those that kinds and registered models import."""

from raykiln.plugins.interface import Kind, Objective, Plan, Prepared, Served, load_kind

__all__ = ["Kind", "Objective", "Plan", "Prepared", "Served", "load_kind"]
