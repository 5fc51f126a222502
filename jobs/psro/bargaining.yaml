# Two players split a pool of items that each values privately. A coin picks who offers first.
# Add `exploration=null` to the command for plain PSRO.
kind: psro
game: {name: bargaining, params: {discount: 0.99}}
iterations: 9
solver: rrd
oracle: {name: ppo, steps: 60_000, batch: 1500}
payoffs: {episodes: 500}
regret: {every: 3}
exploration: {criterion: max-min, beta: 0.3, episodes: 200}
