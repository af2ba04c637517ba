apiVersion: v1
kind: ConfigMap
metadata:
  name: rewardstream
data:
  REWARDSTREAM_RUN: quickstart # keda.yaml has it too, in the stream's name
  REWARDSTREAM_OUTPUT: /runs/quickstart
  HF_HOME: /runs/.cache
---
# The trainer and the agent workers share it, so its storage class must allow several nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rewardstream-runs
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
