kind: psro
name: my-equilibrium
game:
  name: kuhn_poker         # any two-player OpenSpiel game, or harvest; or else one of these:
  # payoffs: {row: [[4, 0], [3, 2]], column: [[4, 3], [0, 2]]}
  # pettingzoo: my_module:make_env
iterations: 15             # each adds one response per player
solver: nash               # or max-welfare-nash, max-welfare-cce, uniform, prd, rrd, alpha-rank
oracle:
  name: ppo                # or sac; or exact, for small games
  # start: warm            # go on from the newest response, where a game takes long to learn
# exploration:             # Ex²PSRO: steer toward equilibria that are good for both
#   criterion: max-min
