"""What the reinforcement-learning kinds share: their settings, networks and RLlib set-up."""
