apiVersion: v1
kind: ConfigMap
metadata:
  name: rewardstream
data:
  REWARDSTREAM_RUN: quickstart # The stream's name in keda.yaml must contain the same name.
  REWARDSTREAM_OUTPUT: /runs/quickstart
  HF_HOME: /cache
---
# The output folder. Only the trainer's pod mounts it, because the weights go through an object store.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rewardstream-runs
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
