# For `ray up`. Fill in the words in capitals. README.md has the steps.
cluster_name: raykiln
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider: {type: gcp, region: us-central1, availability_zone: us-central1-a, project_id: YOUR_PROJECT}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          # One with Docker and NVIDIA's driver, such as a Deep Learning VM image.
          initializeParams: {diskSizeGb: 300, sourceImage: YOUR_IMAGE}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: &gpus {CPU: 48, GPU: 4, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-48
      disks: *disks
      scheduling: [{onHostMaintenance: TERMINATE}]
  gpu-spot:
    min_workers: 0
    max_workers: 4
    resources: *gpus
    node_config:
      machineType: g2-standard-48
      disks: *disks
      scheduling: [{preemptible: true}, {onHostMaintenance: TERMINATE}]

docker:
  image: YOUR_REGISTRY/raykiln:0.1.0-cuda
  container_name: raykiln
  pull_before_run: true
  run_options: ["--ulimit nofile=65536:65536"]

# The image has everything. Left out, these would be Ray's defaults, which install another Ray.
initialization_commands: []
setup_commands: []
head_setup_commands: [pip install --user google-api-python-client cryptography]
worker_setup_commands: []

# The dashboard stays on the head's loopback. `ray dashboard` makes a tunnel to it.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  # It takes up the jobs that were waiting or running before the head restarted.
  - raykiln node queue
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
  # At a preemption notice it drains the node, so that jobs checkpoint. It ends with the node.
  - raykiln node watch gcp --detach
