apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchproof
spec:
  selector:
    matchLabels: {app: batchproof}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: batchproof}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # Otherwise the Service below would set BATCHPROOF_PORT to a tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 10 s of draining, then up to 60 s for accepted requests.
      terminationGracePeriodSeconds: 75
      # Lets the image's user write to the decision log's volume.
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: batchproof
          image: batchproof:0.1.0
          args: [--device=cuda, --drain-seconds=10, --decision-log=/decisions]
          env:
            - name: BATCHPROOF_API_KEY
              valueFrom:
                secretKeyRef: {name: batchproof, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
          # The port opens only once the models have loaded and passed their checks.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: decisions, mountPath: /decisions}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: batchproof-models, readOnly: true}
        # Not defined here, so that deleting these objects does not delete the log.
        - name: decisions
          persistentVolumeClaim: {claimName: batchproof-decisions}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: batchproof
spec:
  selector: {app: batchproof}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchproof
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: batchproof}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchproof
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: batchproof}
