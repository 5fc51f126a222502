# MLflow for the cluster. The Secret raykiln-mlflow names its database and its bucket.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      # Else Kubernetes sets MLFLOW_PORT to tcp://..., after the Service below.
      enableServiceLinks: false
      containers:
        - name: mlflow
          image: raykiln:0.1.0-cpu
          command:
            - mlflow
            - server
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            # MLflow compares the port too. localhost is for kubectl port-forward. Add an Ingress's name here.
            - --allowed-hosts=mlflow,mlflow:*,mlflow.$(NAMESPACE):*,mlflow.$(NAMESPACE).svc:*,mlflow.$(NAMESPACE).svc.cluster.local:*,localhost:*,127.0.0.1:*
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
          envFrom: [{secretRef: {name: raykiln}}, {secretRef: {name: raykiln-mlflow}}]
          ports: [{containerPort: 5000}]
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports: [{port: 5000}]
