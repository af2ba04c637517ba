# Without a `trainer` section, a reward worker does not exit when the run is done. KEDA scales it down instead.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rewardstream-reward-workers
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: reward-workers}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: reward-workers}
    spec:
      restartPolicy: Always
      terminationGracePeriodSeconds: 15
      enableServiceLinks: false # The links' REWARDSTREAM_ variables would be read as settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: reward-workers
          image: rewardstream
          command: [rewardstream, reward-worker, config.yaml, trainer=null]
          envFrom: [configMapRef: {name: rewardstream}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          resources: {requests: {cpu: 500m, memory: 256Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
