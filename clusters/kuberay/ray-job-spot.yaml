# A job on spot nodes. It goes on with 8 ranks or more as nodes are taken away, and grows back to 16.
# See docs/clusters.md for REGISTRY, the token and the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator-spot
  namespace: default
spec:
  entrypoint: >-
    orchestrator run --accelerator gpu --ranks 8:16 --standby --max-restarts 100
    --placement-timeout 3600 /opt/orchestrator/examples/trainer.py --run /mnt/runs/demo-spot
    --snapshot-every auto
    --steps 100000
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
          affinity:  # a lost head ends the job
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions: [{key: cloud.google.com/gke-spot, operator: DoesNotExist}]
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
            terminationGracePeriodSeconds: 15  # all that GKE gives a pod on a spot node
            restartPolicy: Never
            nodeSelector:
              cloud.google.com/gke-accelerator: nvidia-l4
              cloud.google.com/gke-spot: "true"
            tolerations:
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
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
                    exec: {command: [python, /opt/orchestrator/clusters/images/drain.py, "12"]}
                volumeMounts:
                  - {name: runs, mountPath: /mnt/runs}
            volumes:
              - name: runs
                persistentVolumeClaim: {claimName: runs}
