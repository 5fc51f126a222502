# Two players race for apples, and can remove each other with a beam. The paper's game has game.params.steps=1000,
# which takes far more training than this. Add `exploration=null` to the command for plain PSRO.
kind: psro
game: {name: harvest, params: {map: dense, steps: 25}}
iterations: 16
solver: rrd
oracle: {name: ppo, steps: 1_200_000, batch: 10_000, minibatch: 2000}
payoffs: {episodes: 2048}
regret: {every: 4, episodes: 10_000}
exploration: {criterion: max-min, beta: 0.3, episodes: 200, anneal: 3}
