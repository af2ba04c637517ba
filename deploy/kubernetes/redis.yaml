apiVersion: v1
kind: Service
metadata:
  name: rewardstream-redis
spec:
  selector: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: redis}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rewardstream-redis
spec:
  serviceName: rewardstream-redis
  selector:
    matchLabels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999}
      containers:
        - name: redis
          image: redis:7.4
          args: [--appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
          resources: {requests: {cpu: 250m, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
