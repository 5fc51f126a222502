"""Environments: finite models from files and recipes, and Gymnasium's, made continuing."""
