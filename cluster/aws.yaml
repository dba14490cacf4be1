# Ray's VM autoscaler on AWS: `ray up cluster/aws.yaml`, then `ray dashboard cluster/aws.yaml` for a tunnel to the Jobs API.
# `ray up` needs `pip install boto3` where you run it. The image has it for the head's autoscaler.
# These nodes have no EFA interfaces, so training that spans several of them goes over TCP.
# Fill in the capitals. The nodes' role must reach the buckets, and the head's must also start instances.
cluster_name: privray
max_workers: 16
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-east-1
  # Name one zone that has the GPU type. Between zones, training is slow and each byte is billed.
  availability_zone: YOUR-ZONE
  # A stopped node would keep its disk, with whatever a job left there.
  cache_stopped_nodes: false
auth: {ssh_user: ubuntu}
docker:
  image: YOUR-REGISTRY/privray:cuda
  container_name: privray
  run_options: [--ulimit nofile=65536:65536]
head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 0}
    node_config: &node
      InstanceType: m6i.2xlarge
      ImageId: AN-IMAGE-WITH-DOCKER-AND-NVIDIA-DRIVER-580-OR-LATER
      IamInstanceProfile: {Name: YOUR-PROFILE}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3, Throughput: 1000, Iops: 4000, Encrypted: true}}]
  cpu:
    max_workers: 8
    resources: {CPU: 8}
    node_config: *node
  gpu:
    max_workers: 8
    resources: {CPU: 192, GPU: 8}
    node_config: {<<: *node, InstanceType: p5.48xlarge}
file_mounts:
  # It sets RAY_AUTH_TOKEN, PRIVRAY_HOME, PRIVRAY_LEDGER and PRIVRAY_TOKEN, each as NAME=VALUE.
  ~/privray.env: ~/.config/privray/cluster.env
cluster_synced_files: []
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/privray.env; RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - set -a; . ~/privray.env; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
