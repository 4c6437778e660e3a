# First: kubectl create secret generic gyroscan --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gyroscan
spec:
  # No `replicas`: the autoscaler below owns it.
  selector:
    matchLabels: {app: gyroscan}
  strategy:
    # An old replica stops only when a new one is ready. This needs one spare GPU.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: gyroscan}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "3000"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: gyroscan}
      containers:
        - name: gyroscan
          image: gyroscan-with-models:1  # From deploy/baked.Dockerfile.
          ports:
            - {name: http, containerPort: 3000}
          env:
            - name: GYROSCAN_API_KEY
              valueFrom:
                secretKeyRef: {name: gyroscan, key: api-key}
            - {name: GYROSCAN_REDIS_URL, value: "redis://gyroscan-redis:6379/0"}
            - {name: GYROSCAN_DEVICE, value: cuda}
            # A Service balances connections, not requests. So new replicas get none until some end.
            - {name: GYROSCAN_CONNECTION_SECONDS, value: "30"}
          resources:
            requests: {cpu: "4", memory: 8Gi, nvidia.com/gpu: 1}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              # Keeps serving until the cluster has stopped sending requests here.
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: gyroscan
spec:
  selector: {app: gyroscan}
  ports:
    - {name: http, port: 3000, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gyroscan
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gyroscan}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
    # Needs prometheus-adapter. Without it, delete this entry, or replicas are never removed.
    - type: Pods
      pods:
        metric: {name: gyroscan_queue_depth}
        target: {type: AverageValue, averageValue: "8"}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gyroscan
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gyroscan}
