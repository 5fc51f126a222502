# MLflow for the cluster, with a login. README.md has the steps, and the keys of the Secret raykiln-mlflow.
# An account of its own keeps it from the role that Ray's pods have for the runs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mlflow
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: mlflow
data:
  # Whoever has a login may write to the team's experiments. The PG variables name the database.
  auth.ini: |
    [mlflow]
    default_permission = EDIT
    database_uri = postgresql+psycopg2://
    admin_username = admin
    auth_cache_ttl_seconds = 60
---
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
      serviceAccountName: mlflow
      # Else Kubernetes sets MLFLOW_PORT to tcp://..., after the Service below.
      enableServiceLinks: false
      containers:
        - name: mlflow
          image: raykiln:0.1.0-cpu
          command:
            - mlflow
            - server
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --backend-store-uri=postgresql+psycopg2://
            # MLflow compares the port too. localhost is for kubectl port-forward. Add an Ingress's name here.
            - --allowed-hosts=mlflow,mlflow:*,mlflow.$(NAMESPACE):*,mlflow.$(NAMESPACE).svc:*,mlflow.$(NAMESPACE).svc.cluster.local:*,localhost:*,127.0.0.1:*
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
          envFrom: [{secretRef: {name: raykiln-mlflow}}]
          volumeMounts: [{name: config, mountPath: /etc/mlflow}]
          ports: [{containerPort: 5000}]
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 4Gi}
      volumes: [{name: config, configMap: {name: mlflow}}]
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app: mlflow}
  ports: [{port: 5000}]
---
# Only Ray's pods of this namespace reach it, and those with the second label. kubectl port-forward is not affected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app: mlflow}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {ray.io/is-ray-node: "yes"}}
        - podSelector: {matchLabels: {raykiln/mlflow-client: "yes"}}
      ports: [{protocol: TCP, port: 5000}]
---
# Gives MLflow the login of the Secret raykiln, so that no job needs the admin's.
apiVersion: batch/v1
kind: Job
metadata:
  name: mlflow-login
spec:
  ttlSecondsAfterFinished: 60
  template:
    metadata:
      labels: {raykiln/mlflow-client: "yes"}
    spec:
      restartPolicy: OnFailure
      serviceAccountName: mlflow
      enableServiceLinks: false
      containers:
        - name: login
          image: raykiln:0.1.0-cpu
          command:
            - python
            - -c
            - |
              import os
              from mlflow.exceptions import RestException
              from mlflow.server import get_app_client
              users, login = get_app_client("basic-auth", "http://mlflow:5000"), (os.environ["JOBS_USER"], os.environ["JOBS_PASSWORD"])
              try:
                  users.create_user(*login)
              except RestException as error:
                  if error.error_code != "RESOURCE_ALREADY_EXISTS":
                      raise
                  users.update_user_password(*login)
          env:
            - {name: MLFLOW_TRACKING_USERNAME, value: admin}
            - {name: MLFLOW_TRACKING_PASSWORD, valueFrom: {secretKeyRef: {name: raykiln-mlflow, key: MLFLOW_AUTH_ADMIN_PASSWORD}}}
            - {name: JOBS_USER, valueFrom: {secretKeyRef: {name: raykiln, key: MLFLOW_TRACKING_USERNAME}}}
            - {name: JOBS_PASSWORD, valueFrom: {secretKeyRef: {name: raykiln, key: MLFLOW_TRACKING_PASSWORD}}}
