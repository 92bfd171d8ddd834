apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: batchproof
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: batchproof, version: "1", autoSelect: true}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: batchproof:0.1.0
      args: [/mnt/models, --port=8080, --device=cuda]
      ports:
        - {containerPort: 8080, protocol: TCP}
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "2", memory: 6Gi, nvidia.com/gpu: 1}
      # The port opens only once the models have loaded and passed their checks.
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: tmp
      emptyDir: {}
