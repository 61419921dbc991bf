# Push the image built from the Dockerfile to your registry, and name it below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: extractor
spec:
  replicas: 2
  # One replica at a time gives its GPU to its successor, so a rollout needs no spare one.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: extractor}
  template:
    metadata:
      labels: {app: extractor}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: serving
          image: extractor-serving:1
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: "1"}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          # Metadata answers only once a version has loaded and warmed up.
          startupProbe:
            httpGet: {path: /v1/models/extractor/metadata, port: rest}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /v1/models/extractor/metadata, port: rest}
          livenessProbe:
            tcpSocket: {port: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: extractor
spec:
  selector: {app: extractor}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
