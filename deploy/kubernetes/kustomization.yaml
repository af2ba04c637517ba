apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rewardstream
resources: [shared.yaml, redis.yaml, run.yaml, reward-workers.yaml, keda.yaml, server.yaml]
images:
  - {name: rewardstream, newName: YOUR-REGISTRY/rewardstream, newTag: latest}
