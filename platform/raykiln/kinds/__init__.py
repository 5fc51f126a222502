"""The built-in kinds, one folder for each family. The names here are those that kinds and registered models import."""

from raykiln.plugins.interface import Kind, Objective, Plan, Prepared, Served, load_kind
from raykiln.plugins.serving import serve

__all__ = ["Kind", "Objective", "Plan", "Prepared", "Served", "load_kind", "serve"]
