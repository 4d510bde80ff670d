# UNTESTED: this has never been applied to a cluster.
#
# Three replicas of the image that deploy/Dockerfile builds. First:
#   kubectl create secret generic keel --from-literal=api-key=KEY
# A router or an InferencePool finds the pods by the label app=keel, on port 8000.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keel
spec:
  replicas: 3
  selector:
    matchLabels: {app: keel}
  template:
    metadata:
      labels: {app: keel}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: keel
          image: keel  # as your registry names it
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --numerics=portable  # the same on every card; hopper is faster if all are H100s
            - --max-model-len=8192
            - --public-metrics
            - --shutdown-timeout=60
          env:
            - name: KEEL_API_KEY
              valueFrom:
                secretKeyRef: {name: keel, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # /health answers once the model is downloaded and loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # SIGTERM closes the port, so routers first get time to learn that the pod is leaving.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: keel
spec:
  selector: {app: keel}
  ports:
    - {name: http, port: 8000, targetPort: http}
