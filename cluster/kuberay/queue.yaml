# The disk on which the head of cluster.yaml keeps its queue: a few kB for each job, and each version of the jobs' code.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raykiln-queue
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
