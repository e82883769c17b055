# For Ray's cluster launcher: ray up deploy/cluster-aws.yaml. docs/deploying.md says what to fill in.
cluster_name: raywake
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token  # `ray up` sends your token to the nodes

provider:
  type: aws  # the launcher's own security group opens only SSH to the outside
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: raywake:0.1.0-cuda
  container_name: raywake
  run_options:
    - --shm-size=32g  # Ray's object store, and 4 GiB for each GPU's NCCL buffers and loader workers
    - --ulimit=nofile=65536:65536
  worker_run_options: [--gpus=all]

available_node_types:
  head:
    resources: {CPU: 0}  # it runs drivers, and no workers
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami AMI  # Ubuntu with Docker, NVIDIA driver 580 or later, and the container toolkit
      IamInstanceProfile: {Name: raywake-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    resources: {}  # Ray works them out from the instance type
    min_workers: 0
    max_workers: 8
    node_config:
      InstanceType: g5.12xlarge  # four A10G
      ImageId: *ami
      IamInstanceProfile: {Name: raywake-worker}  # a role that may use the bucket, so no key is stored
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]
head_node_type: head

setup_commands: []
head_setup_commands:
  - pip install 'boto3>=1.34,<2'  # for the autoscaler
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --object-store-memory=2000000000 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=16000000000
