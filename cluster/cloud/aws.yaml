# For `ray up`. Fill in the words in capitals. README.md has the steps.
cluster_name: raykiln
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider: {type: aws, region: us-west-2, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image YOUR_AMI # One with Docker and NVIDIA's driver, such as a Deep Learning AMI.
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE} # It needs the bucket, EC2, and iam:PassRole for the workers' role.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: &role {Name: YOUR_PROFILE} # It must be allowed to list, get, put and delete in the bucket.
  gpu-spot:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *role
      InstanceMarketOptions: {MarketType: spot}
      # The notices need a token, which with one hop reaches a container only on the host's network.
      MetadataOptions: {HttpEndpoint: enabled, HttpPutResponseHopLimit: 2}

docker:
  image: YOUR_REGISTRY/raykiln:0.1.0-cuda
  container_name: raykiln
  pull_before_run: true
  run_options: ["--ulimit nofile=65536:65536"]

# The image has everything. Left out, these would be Ray's defaults, which install another Ray.
initialization_commands: []
setup_commands: []
head_setup_commands: []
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
  - raykiln node watch aws --detach
