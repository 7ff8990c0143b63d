# The volume that every pod mounts at /mnt/runs. It outlives the clusters.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
  namespace: default
spec:
  accessModes: [ReadWriteMany]
  storageClassName: standard-rwx  # Filestore on GKE
  resources:
    requests: {storage: 1Ti}
