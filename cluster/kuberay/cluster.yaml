# A team's cluster. Its workers come and go with the jobs in the queue. README.md has the steps.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raykiln
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: raykiln-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    # Only drivers run here. Each takes about half a GB, and a waiting job has none.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        # With queue.yaml's volume and the hook below, waiting and running jobs outlast this pod.
        securityContext: {fsGroup: 1000}
        volumes: [{name: queue, persistentVolumeClaim: {claimName: raykiln-queue}}]
        containers:
          - name: ray-head
            image: raykiln:0.1.0-cpu
            envFrom: [{secretRef: {name: raykiln}}]
            env: [{name: RAYKILN_QUEUE_DIR, value: /queue/jobs}]
            volumeMounts: [{name: queue, mountPath: /queue}]
            lifecycle: {postStart: {exec: {command: [sh, -c, "raykiln node queue || true"]}}}
            resources:
              requests: {cpu: "4", memory: 32Gi}
              limits: {cpu: "4", memory: 32Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: raykiln:0.1.0-cpu
              envFrom: [{secretRef: {name: raykiln}}]
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: raykiln:0.1.0-cuda
              envFrom: [{secretRef: {name: raykiln}}]
              resources:
                requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
    - groupName: gpu-spot
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          # This label is GKE's. On EKS it is eks.amazonaws.com/capacityType: SPOT.
          nodeSelector: {cloud.google.com/gke-spot: "true"}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: raykiln:0.1.0-cuda
              envFrom: [{secretRef: {name: raykiln}}]
              resources:
                requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
    # For jobs on several nodes. It is off: put in your cluster's RDMA resource, and raise maxReplicas.
    - groupName: gpu-rdma
      replicas: 0
      minReplicas: 0
      maxReplicas: 0
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: raykiln:0.1.0-cuda
              envFrom: [{secretRef: {name: raykiln}}]
              securityContext: {capabilities: {add: [IPC_LOCK]}}
              resources:
                requests: {cpu: "64", memory: 384Gi, nvidia.com/gpu: "8", rdma/rdma_shared_device_a: "1"}
                limits: {cpu: "64", memory: 384Gi, nvidia.com/gpu: "8", rdma/rdma_shared_device_a: "1"}
