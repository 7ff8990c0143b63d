# One job on a cluster of its own, which is deleted afterwards. Only the pool that the entry point
# asks for grows: for TPUs, run `orchestrator run --topology v6e:4x4` with examples/tpu_spmd.py.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator-job
  namespace: default
spec:
  entrypoint: >-
    orchestrator run --accelerator gpu --ranks 8 --max-restarts 3 --placement-timeout 1800
    /opt/orchestrator/examples/trainer.py --run /mnt/runs/demo --snapshot-every auto
  backoffLimit: 2  # a lost head means a new cluster, which resumes from the volume
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: ray-token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
    headGroupSpec:
      # For the driver and the coordinator, but no ranks. Its memory is for a lone worker's snapshots.
      rayStartParams: {num-cpus: "0", object-store-memory: "4000000000"}
      template:
        spec:
          terminationGracePeriodSeconds: 180
          restartPolicy: Never
          initContainers:
            # A new Filestore volume is root's, and fsGroup does not apply to one that pods share.
            - name: own-the-volume
              image: busybox:1.37
              command: [chown, "1000:100", /mnt/runs]  # Ray's user
              securityContext: {runAsUser: 0}
              resources:
                requests: {cpu: 100m, memory: 64Mi}
                limits: {cpu: 100m, memory: 64Mi}
              volumeMounts:
                - {name: runs, mountPath: /mnt/runs}
          containers:
            - name: ray
              image: REGISTRY/orchestrator-gpu
              env:
                # How long `ray job stop` waits for the last save. Ray's default is 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "150"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 64Gi}
                limits: {cpu: "4", memory: 64Gi}
              volumeMounts:
                - {name: runs, mountPath: /mnt/runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: runs}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {object-store-memory: "4000000000"}  # snapshots lie outside it
        template:
          spec:
            terminationGracePeriodSeconds: 180
            restartPolicy: Never
            nodeSelector:
              cloud.google.com/gke-accelerator: nvidia-l4
            containers:
              - name: ray
                image: REGISTRY/orchestrator-gpu
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                  # Time to commit the newest snapshot if the head is lost.
                  - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
                ports:
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "40", memory: 168Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "40", memory: 168Gi, nvidia.com/gpu: "4"}
                # On SIGTERM, Ray would end its workers at once. Draining first reaches should_stop().
                lifecycle:
                  preStop:
                    exec: {command: [python, /opt/orchestrator/clusters/images/drain.py, "150"]}
                volumeMounts:
                  - {name: runs, mountPath: /mnt/runs}
            volumes:
              - name: runs
                persistentVolumeClaim: {claimName: runs}
      - groupName: tpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        numOfHosts: 4  # the 16 chips of a 4x4 slice, 4 to a host
        rayStartParams: {object-store-memory: "4000000000"}  # snapshots lie outside it
        template:
          spec:
            terminationGracePeriodSeconds: 180
            restartPolicy: Never
            nodeSelector:
              cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
              cloud.google.com/gke-tpu-topology: 4x4
            containers:
              - name: ray
                image: REGISTRY/orchestrator-tpu
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                  # Time to commit the newest snapshot if the head is lost.
                  - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
                ports:
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "100", memory: 640Gi, google.com/tpu: "4"}
                  limits: {cpu: "100", memory: 640Gi, google.com/tpu: "4"}
                # On SIGTERM, Ray would end its workers at once. Draining first reaches should_stop().
                lifecycle:
                  preStop:
                    exec: {command: [python, /opt/orchestrator/clusters/images/drain.py, "150"]}
                volumeMounts:
                  - {name: runs, mountPath: /mnt/runs}
            volumes:
              - name: runs
                persistentVolumeClaim: {claimName: runs}
