apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: rewardstream-redis
spec:
  secretTargetRef: [{parameter: password, name: rewardstream-redis, key: password}]
---
# The triggers count the entries that are unread, those that wait in the queues of teams that share the pool, and those
# that are unfinished. KEDA follows the trigger that asks for more workers.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: rewardstream-reward-workers
spec:
  scaleTargetRef: {name: rewardstream-reward-workers}
  minReplicaCount: 1
  maxReplicaCount: 32
  triggers:
    - type: redis-streams
      authenticationRef: {name: rewardstream-redis}
      metadata:
        address: rewardstream-redis.rewardstream:6379
        stream: "rs:{quickstart}:trajectories"
        consumerGroup: "pool:default"
        lagCount: "16"
        activationLagCount: "0"
    - type: redis
      authenticationRef: {name: rewardstream-redis}
      metadata:
        address: rewardstream-redis.rewardstream:6379
        listName: "rs:{quickstart}:trajectories:queued:pool:default"
        listLength: "16"
    - type: redis-streams
      authenticationRef: {name: rewardstream-redis}
      metadata:
        address: rewardstream-redis.rewardstream:6379
        stream: "rs:{quickstart}:trajectories"
        consumerGroup: "pool:default"
        pendingEntriesCount: "192"
