# kubectl create secret generic reprise --from-literal=api-key=...
# kubectl apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: reprise
spec:
  selector: {app: reprise}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: reprise
spec:
  serviceName: reprise
  replicas: 1
  selector:
    matchLabels: {app: reprise}
  template:
    metadata:
      labels: {app: reprise}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 130 # Running requests get 120.
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: reprise
          image: registry.example.com/reprise # Yours, built from deploy/Dockerfile.
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --cache-dir-size=20G]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: reprise, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # The server sizes its threads and its KV cache by these. A GPU is `nvidia.com/gpu: 1`.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
          startupProbe: # The first start downloads the model.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
