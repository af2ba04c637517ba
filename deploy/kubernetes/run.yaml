# The roles that end with the run. Raise `parallelism` for more agent workers.
# A Job takes the status 0 to mean that its work is done, so a role that is evicted must exit with another.
apiVersion: batch/v1
kind: Job
metadata:
  name: rewardstream-producer
spec:
  parallelism: 1
  backoffLimit: 100 # Evictions count as failures too.
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: producer}
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 15
      enableServiceLinks: false # The links' REWARDSTREAM_ variables would be read as settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: producer
          image: rewardstream
          command: [rewardstream, producer, --fail-on-signal, config.yaml]
          envFrom: [configMapRef: {name: rewardstream}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          resources: {requests: {cpu: 100m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rewardstream-agent-workers
spec:
  parallelism: 1
  backoffLimit: 100 # Evictions count as failures too.
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: agent-workers}
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 15
      enableServiceLinks: false # The links' REWARDSTREAM_ variables would be read as settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: agent-workers
          image: rewardstream
          command: [rewardstream, agent-worker, --fail-on-signal, config.yaml]
          envFrom: [configMapRef: {name: rewardstream}, secretRef: {name: rewardstream-weights}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          resources: {requests: {cpu: "1", memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: rewardstream-trainer
spec:
  parallelism: 1
  backoffLimit: 100 # Evictions count as failures too.
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: trainer}
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false # The links' REWARDSTREAM_ variables would be read as settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: trainer
          image: rewardstream
          command: [rewardstream, trainer, --fail-on-signal, config.yaml]
          envFrom: [configMapRef: {name: rewardstream}, secretRef: {name: rewardstream-weights}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          resources: {requests: {cpu: "2", memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: runs, mountPath: /runs}, {name: cache, mountPath: /cache}]
        - name: jobs # It reads checkpoints and the archive, so it runs beside the trainer.
          image: rewardstream
          command: [rewardstream, jobs, work, --until-done, --fail-on-signal, config.yaml]
          envFrom: [configMapRef: {name: rewardstream}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          resources: {requests: {cpu: 100m, memory: 2Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: runs, mountPath: /runs}, {name: cache, mountPath: /cache}]
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: rewardstream-runs}}
        - {name: cache, emptyDir: {}}
