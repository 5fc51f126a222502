"""RLlib's PPO with a robust critic target."""
