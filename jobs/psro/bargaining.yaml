# Two players split a pool of items that each values privately. A coin picks who offers first.
# Add `exploration=null` to the command for plain PSRO.
kind: psro
game: {name: bargaining, params: {discount: 0.99}}
iterations: 24
solver: rrd
oracle: {name: ppo, start: warm, steps: 200_000, batch: 8000, minibatch: 1000, entropy: 0.02}
payoffs: {episodes: 4000}
regret: {every: 8, episodes: 40_000}
exploration: {criterion: max-min, beta: 0.3, episodes: 2000, anneal: 8}
