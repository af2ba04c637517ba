# The HTTP API. Its servers keep no state, so they need no volume, and any of them can take any request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rewardstream-server
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      restartPolicy: Always
      terminationGracePeriodSeconds: 45 # The preStop hook takes 5 seconds, and open requests get 30.
      enableServiceLinks: false # The links' REWARDSTREAM_ variables would be read as settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
      containers:
        - name: server
          image: rewardstream
          command: [rewardstream, serve, config.yaml, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: {name: rewardstream}
            # Each key of this Secret is a team's name, and its value is the team's token.
            - {secretRef: {name: rewardstream-tokens}, prefix: REWARDSTREAM_SERVE__TOKENS__}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: rewardstream-redis, key: password}}
            - {name: REWARDSTREAM_REDIS__URL, value: "redis://:$(REDIS_PASSWORD)@rewardstream-redis:6379"}
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe: # It leaves Redis out, because a restart would not bring Redis back.
            httpGet: {path: /openapi.json, port: http}
            initialDelaySeconds: 15
            timeoutSeconds: 10
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # The Service needs a moment to stop sending requests here.
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: rewardstream-server
spec:
  selector: {app.kubernetes.io/name: rewardstream, app.kubernetes.io/component: server}
  ports: [{name: http, port: 8080, targetPort: http}]
