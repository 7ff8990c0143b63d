# Ray's cluster launcher on GCP, with a pool of GPU machines.
# See docs/clusters.md for PROJECT, REGISTRY, roles and the token. Save to gs://BUCKET/... from here.
cluster_name: orchestrator-gpu
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

file_mounts:
  /etc/ray/auth_token: ~/.ray/auth_token

initialization_commands:
  - command -v docker || (sudo apt-get update && sudo apt-get install -y docker.io)
  - sudo usermod -aG docker $USER && sudo systemctl restart docker
  - gcloud auth configure-docker --quiet $(echo REGISTRY | cut -d/ -f1)

docker:
  container_name: ray
  image: REGISTRY/orchestrator-gpu
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/ray/auth_token
    - --env RAY_JOB_STOP_WAIT_TIME_S=150
    - --env RAY_gcs_rpc_server_reconnect_timeout_s=600  # time to commit if the head is lost
    - --env RAY_worker_niceness=0

setup_commands: []  # the image has everything
head_setup_commands:
  - pip install google-api-python-client

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver and the coordinator, but no ranks
    node_config:
      machineType: n2-highmem-8  # it holds the copies of a lone worker's snapshots
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      machineType: g2-standard-48  # four L4s
      scheduling: {onHostMaintenance: TERMINATE}
      metadata:
        items:
          - {key: install-nvidia-driver, value: "True"}
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # Any image family with an NVIDIA driver from 580 on, and the container toolkit.
            sourceImage: projects/deeplearning-platform-release/global/images/family/GPU_IMAGE_FAMILY
