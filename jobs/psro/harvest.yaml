# Apples regrow only near other apples. The other map is game.params.map=dense.
# Add `exploration=null` to the command for plain PSRO.
kind: psro
game: {name: harvest, params: {map: sparse}}
iterations: 6
solver: rrd
oracle: {name: ppo, steps: 100_000, batch: 10_000, minibatch: 1000, epochs: 3, discount: 0.99}
payoffs: {episodes: 40}
regret: {every: 6, episodes: 128}
exploration: {criterion: max-min, beta: 0.3, episodes: 10}
