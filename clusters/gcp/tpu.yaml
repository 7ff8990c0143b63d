# Ray's cluster launcher on GCP, with one multi-host TPU slice.
# See docs/clusters.md for PROJECT, REGISTRY, roles and the token. Save to gs://BUCKET/... from here.
cluster_name: orchestrator-tpu
max_workers: 1
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: PROJECT
  region: us-east5
  availability_zone: us-east5-b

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
  image: REGISTRY/orchestrator-tpu
  run_options:
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/ray/auth_token
    - --env RAY_JOB_STOP_WAIT_TIME_S=150
    - --env RAY_gcs_rpc_server_reconnect_timeout_s=600  # time to commit if the head is lost
    - --env RAY_worker_niceness=0
  worker_run_options:
    - --privileged  # for the TPU devices
    - --ulimit memlock=-1:-1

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
  tpu:
    # The launcher counts a slice as one worker, and cannot scale slices by demand.
    min_workers: 1
    max_workers: 1
    resources: {TPU: 4}  # on each host
    node_config:
      acceleratorType: v6e-16
      runtimeVersion: v2-alpha-tpuv6e
      serviceAccount:
        email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
        scope: [https://www.googleapis.com/auth/cloud-platform]
