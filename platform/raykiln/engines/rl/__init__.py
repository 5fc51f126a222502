"""What the reinforcement-learning kinds share: their workers, networks, checkpoints and RLlib set-up."""
