# Only a cache: losing it costs time, not frames.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gyroscan-redis
spec:
  selector:
    matchLabels: {app: gyroscan-redis}
  template:
    metadata:
      labels: {app: gyroscan-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999}
      containers:
        - name: redis
          image: redis:7.2-alpine
          args: [--save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
          resources:
            requests: {cpu: 100m, memory: 384Mi}
            limits: {memory: 384Mi}
          readinessProbe:
            tcpSocket: {port: 6379}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
---
apiVersion: v1
kind: Service
metadata:
  name: gyroscan-redis
spec:
  selector: {app: gyroscan-redis}
  ports:
    - {port: 6379}
---
# Whoever can write to the cache can forge a reading, so only the service may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gyroscan-redis
spec:
  podSelector:
    matchLabels: {app: gyroscan-redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: gyroscan}
      ports:
        - {port: 6379}
