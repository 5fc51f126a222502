kind: psro
game: {name: kuhn_poker}
iterations: 15
solver: nash
oracle: {name: ppo}
