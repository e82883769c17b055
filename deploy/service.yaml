# `raywake serve` in front of raycluster.yaml. Put in your bucket. docs/deploying.md names the Secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: raywake-service
spec:
  replicas: 1
  selector: {matchLabels: {app: raywake-service}}
  template:
    metadata:
      labels: {app: raywake-service}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: service
          image: raywake:0.1.0-cpu
          command:
            - raywake
            - serve
            - --host=0.0.0.0
            - --address=http://raywake-head-svc:8265
            - --store=s3://bucket/runs
            - --data-root=s3://bucket/data
            - --max-workers=32
          envFrom: [{secretRef: {name: raywake-storage}}]
          env:
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: raywake-token, key: auth_token}}}
            - {name: RAYWAKE_TOKEN, valueFrom: {secretKeyRef: {name: raywake-team-token, key: token}}}
          ports: [{containerPort: 8266}]
          readinessProbe: {httpGet: {path: /, port: 8266}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}  # a download joins sharded weights in memory
---
apiVersion: v1
kind: Service
metadata:
  name: raywake-service
spec:
  type: ClusterIP  # to reach it from outside, add an Ingress with TLS
  selector: {app: raywake-service}
  ports: [{port: 8266}]
