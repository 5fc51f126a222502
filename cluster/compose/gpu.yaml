# Add it with -f, and set FLAVOUR=cuda. Keep to one worker: each would offer all of the GPUs.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
