kind: script
name: my-script
# It runs in a copy of this file's folder, once on each worker, with torchrun's variables and no shell.
command: python train.py --lr {lr}   # {checkpoint_dir}, {output_dir} and {seed} are there too
params:
  lr: 1e-2
objective:                           # what the script reports with raykiln.log; a sweep ranks by it
  metric: val/loss
  mode: min
resources:
  workers: 1
# steps: 1000                        # the last step that it logs, for the progress bar and ASHA; also {steps}
# data: {train: ~/data/train.csv}    # goes to the nodes that lack it; write {data.train} in the command
