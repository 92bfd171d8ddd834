apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: breast-cancer
spec:
  predictor:
    model:
      modelFormat: {name: batchproof}
      # KServe assumes v1, and then passes over the runtime in kserve.yaml.
      protocolVersion: v2
      # The folder that holds your models.
      storageUri: pvc://batchproof-models/
